#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "io/fd.h"
#include "nccl/engine.h"

namespace multiworld::nccl {

// The two threads that look after all the NCCL engines of a process. One polls CUDA and NCCL. The
// other exchanges control messages and enforces deadlines, and never calls CUDA: any CUDA call can
// block behind a thread that waits for the very kernel that has timed out.
//
// It starts with the first engine, holds each until its teardown is over, and is never destroyed. A
// forked child has its own.
class Watchdog {
 public:
  static Watchdog& get();

  // Null if this process has made no NCCL engine.
  static Watchdog* existing();

  void add(std::shared_ptr<Engine> engine);
  void remove(const Engine& engine);

  // An engine has a new task. This costs nothing unless the threads had gone idle.
  void onTask();

  // Keeps the short period until `task` is done, for a caller who will not wait for it in person.
  void expedite(Task& task);

  bool hasKernelsOn(int device);
  bool isStopped() const { return stopped_; }

  // For the end of the process, before CUDA is unloaded: lets open tasks finish or aborts them,
  // gives teardowns a moment to leave CUDA, and makes no call of its own afterwards.
  void stop();

 private:
  Watchdog() = default;

  std::vector<std::shared_ptr<Engine>> engines();
  void start(const char* name, void (Engine::*visit)(), bool& running);
  void wake();
  void run(void (Engine::*visit)());

  const uint32_t generation_ = forkGeneration();
  std::atomic<bool> stopped_ = false;
  std::atomic<uint64_t> tasks_ = 0;
  std::atomic<int> expedited_ = 0;

  // A thread has begun a long sleep, or is about to: for lack of tasks, or because of too many.
  std::atomic<bool> idle_ = false;
  std::atomic<bool> backingOff_ = false;

  std::mutex mutex_;  // Guards the rest. No engine's lock is taken under it.
  std::vector<std::shared_ptr<Engine>> engines_;
  uint64_t wakes_ = 0;
  bool watching_ = false;  // Whether each of the two threads is running.
  bool polling_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::nccl
