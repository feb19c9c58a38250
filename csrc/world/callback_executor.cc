#include "world/callback_executor.h"

#include <system_error>
#include <utility>

#include "base/memory.h"
#include "base/thread.h"
#include "base/thread_exit.h"
#include "base/timing.h"

namespace multiworld {
namespace {

thread_local bool onPoolThread = false;

// Retries an allocation that must not fail: destructors post tasks, and a strand that is missing
// from the queue would never run again.
void retryAllocation(const auto& allocate) {
  for (;; awaitMemory()) {
    try {
      return allocate();
    } catch (const std::bad_alloc&) {
      releaseReservedMemory();
    }
  }
}

}  // namespace

CallbackExecutor::CallbackExecutor() {
  const std::lock_guard lock(mutex_);
  for (int i = 0; i < kMinThreads; ++i) addThread();
}

bool CallbackExecutor::isCurrentThread() {
  return onPoolThread;
}

void CallbackExecutor::post(Strand strand, Task task) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return abandoned_.push_back(std::move(task));
  const bool wasIdle = !strands_.contains(strand);
  retryAllocation([&] { strands_[strand].push_back(std::move(task)); });
  if (!wasIdle) return;
  makeRunnable(strand);
  if (threads_ == running_) addThread();
  posted_.notify_one();
}

void CallbackExecutor::makeRunnable(Strand strand) {
  retryAllocation([&] { runnable_.push_back(strand); });
}

void CallbackExecutor::stop(Time deadline) {
  std::unique_lock lock(mutex_);
  drained_.wait_until(lock, deadline, [this] { return strands_.empty(); });
  stopped_ = true;
}

void CallbackExecutor::addThread() {
  try {
    startThread("mw-callbacks", [this] { work(); });
    ++threads_;
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next post tries again.
  } catch (const std::bad_alloc&) {
    releaseReservedMemory();
  }
}

// Waits until this thread should run a task. Returns false if the thread is no longer needed.
bool CallbackExecutor::awaitTask(std::unique_lock<std::mutex>& lock) {
  for (;;) {
    if (!runnable_.empty() && !stopped_) {
      if (running_ == 0 || Clock::now() >= lastStart_ + kSlowCallback) return true;
      posted_.wait_until(lock, lastStart_ + kSlowCallback);
    } else if (threads_ <= kMinThreads) {
      posted_.wait(lock);
    } else if (posted_.wait_for(lock, kSpareThreadIdleTimeout) == std::cv_status::timeout &&
               runnable_.empty() && threads_ > kMinThreads) {
      return false;
    }
  }
}

void CallbackExecutor::work() {
  onPoolThread = true;
  sleepInsteadOfExiting([] { return true; });
  std::unique_lock lock(mutex_);
  while (awaitTask(lock)) {
    const Strand strand = runnable_.front();
    runnable_.pop_front();
    std::deque<Task>& tasks = strands_.at(strand);
    Task task = std::exchange(tasks.front(), nullptr);
    tasks.pop_front();
    lastStart_ = Clock::now();
    ++running_;
    if (!runnable_.empty()) {
      if (threads_ == running_) addThread();
      posted_.notify_one();
    }

    lock.unlock();
    awaitMemory();  // Taking the GIL allocates, and Python aborts if that fails.
    runLogged(task);
    task = nullptr;
    lock.lock();

    --running_;
    lastStart_ = {};  // Any other running task is known to be slow, so do not wait for it.
    if (!tasks.empty()) {
      makeRunnable(strand);
    } else if (strands_.erase(strand); strands_.empty()) {
      drained_.notify_all();
    }
  }
  --threads_;
}

}  // namespace multiworld
