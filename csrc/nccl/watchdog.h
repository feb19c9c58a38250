#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/engine.h"

namespace multiworld::nccl {

// Two threads that drive all NCCL engines of the process. One polls CUDA and NCCL. The other
// exchanges control messages and enforces deadlines. That one never calls CUDA, because any CUDA
// call can block behind a thread that is waiting for the kernel that has timed out.
//
// The watchdog starts with the first engine, owns each engine until its teardown has finished, and
// is never destroyed. A forked child gets a new watchdog.
class Watchdog {
 public:
  static Watchdog& get();

  // Returns null if this process has never created an NCCL engine.
  static Watchdog* existing();

  void add(std::shared_ptr<Engine> engine);
  void remove(const Engine& engine);

  // Called for each new task. Wakes the threads if they are idle, and otherwise takes no lock.
  void onTask();

  // Keeps polling at kBusyPeriod until `task` is done, for a task that no thread will wait for.
  void expedite(Task& task);

  bool hasKernelsOn(int device);
  bool isStopped() const { return stopped_; }

  // Called at process exit, before CUDA is unloaded. Lets pending tasks finish or aborts them, and
  // waits up to kExitTimeout for teardowns to finish. The watchdog makes no CUDA call afterwards.
  void stop();

 private:
  Watchdog() = default;

  std::vector<std::shared_ptr<Engine>> engines();
  void start(const char* name, void (Engine::*visit)(), bool& running);
  void wake();
  void run(void (Engine::*visit)());

  std::atomic<bool> stopped_ = false;
  std::atomic<uint64_t> tasks_ = 0;
  std::atomic<int> expedited_ = 0;

  // Set when a thread starts a long sleep: idle_ when there are no tasks, and backingOff_ when the
  // call rate is high.
  std::atomic<bool> idle_ = false;
  std::atomic<bool> backingOff_ = false;

  std::mutex mutex_;  // Guards the fields below. No engine's lock is taken while it is held.
  std::vector<std::shared_ptr<Engine>> engines_;
  uint64_t wakes_ = 0;
  bool watching_ = false;  // Whether each of the two threads is running.
  bool polling_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::nccl
