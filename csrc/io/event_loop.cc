#include "io/event_loop.h"

#include "base/memory.h"

namespace multiworld {

EventLoop::EventLoop(const char* threadName) {
  startThread(threadName, [this] { run(); });
}

Subscription EventLoop::watch(int fd, uint32_t events, std::function<void()> handler) {
  const uint64_t id = nextId_++;
  poller_.watch(fd, events, id);
  watchers_[id] = std::make_shared<std::function<void()>>(std::move(handler));
  return Subscription([this, fd, id] {
    poller_.forget(fd);
    watchers_.extract(id);  // Unlike erase, destroys the handler once the map is consistent.
  });
}

Subscription EventLoop::at(Time when, std::function<void()> handler) {
  const std::pair key(when, nextId_++);
  timers_.emplace(key, std::move(handler));
  if (when < sleepingUntil_) {
    sleepingUntil_ = {};
    poller_.wake();
  }
  return Subscription([this, key] { timers_.extract(key); });
}

Subscription EventLoop::onOutOfMemory(std::function<void()> handler) {
  const uint64_t id = nextId_++;
  outOfMemoryHandlers_.emplace(id, std::move(handler));
  return Subscription([this, id] { outOfMemoryHandlers_.extract(id); });
}

// Iterates by id, because a handler may end any subscription and so invalidate iterators.
void EventLoop::reportOutOfMemory() {
  ranOutOfMemory_ = false;
  for (auto next = outOfMemoryHandlers_.begin(); next != outOfMemoryHandlers_.end();) {
    const uint64_t id = next->first;
    ranOutOfMemory_ |= runLogged(next->second);
    next = outOfMemoryHandlers_.upper_bound(id);
  }
}

void EventLoop::run() {
  Poller::Events buffer;
  Lock held = lock();
  for (;;) {
    while (ranOutOfMemory_) {
      held.unlock();
      awaitMemory();
      held.lock();
      reportOutOfMemory();
    }
    const Time until = timers_.empty() ? kNever : timers_.begin()->first.first;
    sleepingUntil_ = until;
    held.unlock();
    const auto events = poller_.wait(buffer, millisecondsUntil(until));
    held.lock();
    sleepingUntil_ = {};
    dispatch(events);

    const Time now = Clock::now();
    if (timers_.empty() || timers_.begin()->first.first > now) continue;
    // The process may have been stopped since the wait above, so poll again now that the clock has
    // been read. The rounds are bounded so that a flood of input cannot starve the timers.
    for (size_t rounds = watchers_.size() / buffer.size() + 1; rounds > 0; --rounds) {
      dispatch(poller_.wait(buffer, 0));
    }
    while (!timers_.empty() && timers_.begin()->first.first <= now) {
      ranOutOfMemory_ |= runLogged(timers_.extract(timers_.begin()).mapped());
    }
  }
}

void EventLoop::dispatch(std::span<const epoll_event> events) {
  for (const epoll_event event : events) {
    const auto found = watchers_.find(uint64_t{event.data.u64});
    if (found == watchers_.end()) continue;
    const auto handler = found->second;
    ranOutOfMemory_ |= runLogged(*handler);
  }
}

}  // namespace multiworld
