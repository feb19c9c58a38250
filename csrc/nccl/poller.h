#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/engine.h"

namespace multiworld::nccl {

// The one thread that looks after all the communicators of a process. It starts with the first,
// holds each engine until its teardown is over, and is never destroyed. A forked child has its own.
class Poller {
 public:
  static Poller& get();

  // Null if this process has made no NCCL engine.
  static Poller* existing();

  void add(std::shared_ptr<Engine> engine);
  void remove(const Engine& engine);

  // Neither blocks.
  void wake();
  bool isStopped() const { return stopped_; }

  // For the end of the process, before CUDA is unloaded: lets open tasks finish or aborts them,
  // gives teardowns a moment to leave CUDA, and makes no call of its own afterwards.
  void stop();

 private:
  Poller();
  void run();

  const uint32_t generation_;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;  // Guards the rest. Nothing is called under it.
  std::vector<std::shared_ptr<Engine>> engines_;
  bool woken_ = false;
  bool parked_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::nccl
