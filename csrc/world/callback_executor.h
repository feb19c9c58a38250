#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "base/clock.h"

namespace multiworld {

// Runs what may block or call user code: completions of futures, on_broken callbacks, log lines,
// and the release of tensors. Its threads are the only ones of ours that take the GIL. It is never
// destroyed.
//
// Tasks of one strand run one at a time and in order. Normally one thread runs all strands while a
// second stands by. When a task is slow, the standby takes over, so that a blocked callback in one
// world delays no other world. The pool grows by one thread per blocked strand, without limit.
class CallbackExecutor {
 public:
  using Strand = const void*;
  using Task = std::function<void()>;

  CallbackExecutor();
  ~CallbackExecutor() = delete;

  // Safe under any lock. Blocks only while the process is out of memory. Tasks are run, and
  // destroyed, on the pool's threads.
  void post(Strand strand, Task task);

  // Waits until `deadline` for the posted tasks. Later tasks are neither run nor destroyed: the
  // interpreter that they need is going away.
  void stop(Time deadline);

  static bool isCurrentThread();

 private:
  static constexpr int kMinThreads = 2;

  void work();
  bool awaitTask(std::unique_lock<std::mutex>& lock);
  void addThread();
  void makeRunnable(Strand strand);

  std::mutex mutex_;                                      // Guards the fields below.
  std::unordered_map<Strand, std::deque<Task>> strands_;  // With a task queued or running.
  std::deque<Strand> runnable_;
  std::deque<Task> abandoned_;
  int threads_ = 0;
  int running_ = 0;
  Time lastStart_;  // When the newest running task started.
  bool stopped_ = false;
  std::condition_variable posted_;
  std::condition_variable drained_;
};

}  // namespace multiworld
