#include "host/progress.h"

#include <algorithm>

#include "base/memory.h"
#include "base/thread.h"
#include "base/timing.h"

namespace multiworld::host {
namespace {

// Null except on the progress thread, during a client's turn.
thread_local std::vector<std::function<void()>>* deferred = nullptr;

}  // namespace

Progress::Progress() {
  startThread("mw-progress", [this] { run(); });
}

Progress::Id Progress::add(std::weak_ptr<Client> client) {
  const std::lock_guard lock(mutex_);
  clients_[nextId_].client = std::move(client);
  return nextId_++;
}

void Progress::remove(Id id) {
  const std::lock_guard lock(mutex_);
  setAlarm(id, kNever);
  clients_.erase(id);
}

void Progress::serveNow(Id id) {
  const std::lock_guard lock(mutex_);
  ready_.insert(id);
  if (std::exchange(asleep_, false)) poller_.wake();
}

void Progress::serveSoon(Id id) {
  const std::lock_guard lock(mutex_);
  nextTickClients_.push_back(id);
  if (nextTick_ != kNever) return;
  nextTick_ = deadlineIn(kProgressTick);
  if (std::exchange(asleep_, false)) poller_.wake();
}

void Progress::afterTurn(std::function<void()> action) {
  deferred != nullptr ? deferred->push_back(std::move(action)) : action();
}

void Progress::setAlarm(Id id, Time alarm) {
  const auto entry = clients_.find(id);
  if (entry == clients_.end()) return;
  alarms_.erase({std::exchange(entry->second.alarm, alarm), id});
  if (alarm != kNever) alarms_.emplace(alarm, id);
}

std::vector<Progress::Id> Progress::awaitReady() {
  std::unique_lock lock(mutex_);
  const Time until = std::min(nextTick_, alarms_.empty() ? kNever : alarms_.begin()->first);
  const int timeout = ready_.empty() ? millisecondsUntil(until) : 0;
  asleep_ = timeout != 0;
  lock.unlock();
  Poller::Events buffer;
  const auto events = poller_.wait(buffer, timeout);
  lock.lock();
  asleep_ = false;

  for (const epoll_event event : events) ready_.insert(Id{event.data.u64});
  const Time now = Clock::now();
  if (now >= nextTick_) {
    // The allowance grows only over a run of busy ticks. Otherwise a long wait, which calls
    // serveSoon() each time that it checks for Ctrl-C, would keep this thread ticking.
    ticksLeft_ =
        nextTickClients_.empty() ? ticksLeft_ - 1 : std::min(2 * ticksLeft_ + 1, kMaxIdleTicks);
    nextTick_ = ticksLeft_ > 0 ? now + kProgressTick : kNever;
    ready_.insert(nextTickClients_.begin(), nextTickClients_.end());
    nextTickClients_.clear();
  }
  while (!alarms_.empty() && alarms_.begin()->first <= now) {
    const Id id = alarms_.begin()->second;
    ready_.insert(id);
    setAlarm(id, kNever);
  }
  const std::set<Id> ready = std::exchange(ready_, {});
  return {ready.begin(), ready.end()};
}

void Progress::run() {
  // A round that ran out of memory may have lost events and alarms, so the next serves all clients.
  for (bool outOfMemory = false;;) {
    if (outOfMemory) awaitMemory();
    outOfMemory = runLogged([this, outOfMemory] {
      if (outOfMemory) {
        const std::lock_guard lock(mutex_);
        for (const auto& [id, entry] : clients_) ready_.insert(id);
      }
      for (const Id id : awaitReady()) serve(id);
    });
  }
}

void Progress::serve(Id id) {
  std::unique_lock lock(mutex_);
  const auto entry = clients_.find(id);
  std::shared_ptr<Client> client = entry == clients_.end() ? nullptr : entry->second.client.lock();
  if (!client) return;
  lock.unlock();
  Time alarm = kNever;
  std::vector<std::function<void()>> actions;
  deferred = &actions;
  if (runLogged([&] { alarm = client->serve(); })) alarm = deadlineIn(kOutOfMemoryRetryDelay);
  deferred = nullptr;
  for (const auto& action : actions) action();
  client.reset();  // Before locking: if this is the last owner, the destructor takes mutex_.
  lock.lock();
  setAlarm(id, alarm);
}

}  // namespace multiworld::host
