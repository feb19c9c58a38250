#include "store/store_worker.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"

namespace multiworld::store {

void StoreWorker::post(Task task) {
  queue_.push_back(std::move(task));
  start();
}

void StoreWorker::schedule(Task task, Duration delay) {
  scheduled_ = std::move(task);
  scheduledAt_ = deadlineIn(delay);
  start();
}

StoreWorker::Task StoreWorker::close() {
  closed_ = true;
  queue_.clear();
  changed_.notify_all();
  return std::exchange(scheduled_, nullptr);
}

void StoreWorker::waitForPeers(const std::function<void()>& wait) {
  const Subscription resume([this] {
    waitingForPeers_ = false;
    store_->mutex.lock();
  });
  store_->mutex.unlock();
  waitingForPeers_ = true;
  wait();
}

// A store that this process hosts cannot be frozen, and its port is free only once the thread has
// released it, so the wait for such a store is longer. Other members are never worth that wait.
void StoreWorker::await(EventLoop::Lock& lock) {
  const Time limit = deadlineIn(kStoreTimeout);
  while (!changed_.wait_for(lock, kLeaveTimeout, [this] { return !running_; })) {
    if (!*hosted_ || waitingForPeers_ || Clock::now() > limit) return;
  }
}

void StoreWorker::start() {
  MULTIWORLD_ASSERT(store_ != nullptr);
  if (running_) return changed_.notify_all();
  startThread("mw-store", [self = shared_from_this()] { self->run(); });
  running_ = true;
}

void StoreWorker::run() {
  auto lock = loop_.lock();
  do {
    while (!queue_.empty() || scheduled_) runNext(lock);
    // Destroying a store may block, so that also happens without the loop's lock.
    std::shared_ptr<Store> store = closed_ ? std::move(store_) : store_;
    lock.unlock();
    runLogged([&store] {
      const std::lock_guard calling(store->mutex);
      store->onIdle();
    });
    store.reset();
    lock.lock();
  } while (store_ && (closed_ || !queue_.empty() || scheduled_));
  running_ = false;
  changed_.notify_all();
  if (onExit_) runLogged(std::exchange(onExit_, nullptr));
}

// Nothing here allocates outside runLogged, so running out of memory cannot end the thread.
void StoreWorker::runNext(EventLoop::Lock& lock) {
  const bool isScheduled = queue_.empty();
  if (isScheduled && Clock::now() < scheduledAt_) {
    changed_.wait_until(lock, Time(scheduledAt_));  // A copy, since schedule() may change it.
    return;
  }
  Task task = std::exchange(isScheduled ? scheduled_ : queue_.front(), nullptr);
  if (!isScheduled) queue_.pop_front();

  Completion completion;
  const auto call = [&] {
    const std::lock_guard calling(store_->mutex);
    try {
      completion = task(*store_);
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      logLine(LogLevel::kDebug, concat("world ", quote(world_), ": ", error.what()));
    }
  };
  lock.unlock();
  bool outOfMemory = runLogged(std::cref(call));
  lock.lock();
  if (closed_) return;
  if (completion) outOfMemory = runLogged(completion);
  if (outOfMemory && isScheduled && !scheduled_) schedule(std::move(task), kOutOfMemoryRetryDelay);
}

}  // namespace multiworld::store
