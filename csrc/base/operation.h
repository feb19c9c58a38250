#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "base/clock.h"
#include "base/transfer.h"

namespace multiworld {

// The error of a receive that was cancelled before a message matched it.
struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the receive was cancelled") {}
};

// The points in an operation's life that a caller can wait for. On the host they all coincide.
enum class Stage : uint8_t {
  kLaunched,  // Its kernels are on their streams, or never will be.
  kDone,      // Its result is known.
  kReleased,  // Nothing can touch its buffers. An aborted kernel may do so after the result.
};

// A send, receive or collective that an engine has accepted. The engine finishes it exactly once.
// Any thread may read its state.
class Operation {
 public:
  Operation() = default;
  Operation(Operation&&) = delete;
  virtual ~Operation() = default;

  bool done() const { return done_.load(std::memory_order_acquire); }

  // Null for success. Valid once done().
  const std::exception_ptr& error() const { return error_; }

  // Calls `callback` at once if the operation is done. Otherwise the thread that finishes the
  // operation calls it under the engine's lock, so it must not block.
  void whenDone(std::function<void()> callback);

  void finish(std::exception_ptr error = nullptr);

  // The call in words, such as "send(float32[8], dst=1, tag=0)".
  virtual std::string describe() const { return {}; }

  // An operation that is done when this one has reached `stage`.
  virtual Operation& at(Stage /*stage*/) { return *this; }

  // Null unless the operation is exactly one send or receive.
  virtual Transfer* transfer() { return nullptr; }

  // A collective's number among all those of its epoch, on any engine, from 1. Zero for transfers.
  uint64_t sequence = 0;

  // A future or an event loop waits for the operation (Engine::expedite).
  std::atomic<bool> isExpedited = false;

  // Guarded by the engine's lock.
  Duration timeout = kForever;
  Time deadline = kNever;

 private:
  std::atomic<bool> done_ = false;
  std::exception_ptr error_;  // Published by done_.

  std::mutex mutex_;  // Guards callbacks_.
  std::vector<std::function<void()>> callbacks_;
};

using OperationPtr = std::shared_ptr<Operation>;

}  // namespace multiworld
