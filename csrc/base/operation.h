#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "base/clock.h"

namespace multiworld {

// What a receive ends with when it is withdrawn before a message matched it.
struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the receive was cancelled") {}
};

// The outcome of a send, a receive or a collective. Its engine finishes it exactly once, and only
// when nothing can touch its buffers any more. Any thread may look at it.
class Operation {
 public:
  Operation() = default;
  Operation(Operation&&) = delete;
  virtual ~Operation() = default;

  bool done() const { return done_.load(std::memory_order_acquire); }

  // Null for success. Valid once done().
  const std::exception_ptr& error() const { return error_; }

  // Calls `callback` at once if the operation is done, and otherwise on the thread that finishes
  // it, under the engine's lock: it must not block.
  void whenDone(std::function<void()> callback);

  void finish(std::exception_ptr error = nullptr);

  // Guarded by the engine's lock.
  Duration timeout = kForever;
  Time deadline = kNever;

 private:
  std::atomic<bool> done_ = false;
  std::exception_ptr error_;  // Published by done_.
  std::mutex mutex_;          // Guards callbacks_.
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace multiworld
