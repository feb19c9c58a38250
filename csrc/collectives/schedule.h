#pragma once

// A collective is a coroutine that yields Steps. It reads like blocking code but does no I/O, so an
// engine can run it a piece at a time, from any thread, and destroy it half way.

#include <coroutine>
#include <span>
#include <utility>

#include "base/bytes.h"
#include "collectives/kernels.h"

namespace multiworld::collectives {

struct Send {
  int peer = 0;
  ConstBytes data{};

  // Use Link::writeZeroCopy(). That pays if the receiver does not reduce the data and this rank is
  // busy receiving too: one copy by the receiver is then faster than two copies in parallel.
  bool zeroCopy = false;
};

// How incoming elements are reduced with the local `operand` as they arrive.
struct ReduceSpec {
  Combine combine = nullptr;
  const std::byte* operand = nullptr;
  uint8_t incomingSize = 1;  // These three sizes are in bytes per element.
  uint8_t operandSize = 1;
  uint8_t resultSize = 1;
  bool incomingFirst = false;  // The operand order, which ranks with a common result must share.
  int divisor = 1;
};

struct Receive {
  int peer = 0;
  std::byte* into = nullptr;
  size_t bytes = 0;     // The size on the wire.
  ReduceSpec reduce{};  // If `combine` is null, the bytes are just copied.
};

// Transfers that run concurrently, with at most one send to and one receive from each peer. The
// step ends when all have finished. Two rules order them, at the granularity of bytes:
//   - A reducing receive never overtakes the previous receive, whose result may be its operand.
//   - A receive never overtakes the step's only send, if it overwrites the data being sent.
struct Step {
  std::span<const Send> sends{};
  std::span<const Receive> receives{};
  ConstBytes copyFrom{};  // A local copy.
  std::byte* copyTo = nullptr;
};

// A lazy sequence of Steps. What a Step points to is valid until the next call of next().
class Schedule {
 public:
  // NOLINTBEGIN(readability-identifier-naming,readability-convert-member-functions-to-static)
  struct promise_type {
    Schedule get_return_object() { return Schedule(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
    std::suspend_always yield_value(const Step& yielded) {
      step = yielded;
      return {};
    }

    Step step;
  };
  // NOLINTEND(readability-identifier-naming,readability-convert-member-functions-to-static)

  Schedule() = default;
  Schedule(Schedule&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Schedule& operator=(Schedule&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Schedule() {
    if (handle_) handle_.destroy();
  }

  // Returns null after the last step.
  const Step* next() {
    handle_.resume();
    return handle_.done() ? nullptr : &handle_.promise().step;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Schedule(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace multiworld::collectives
