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
  bool chained = false;        // `operand` is the result of the step's previous receive.
  int divisor = 1;
};

struct Receive {
  int peer = 0;
  std::byte* into = nullptr;
  size_t bytes = 0;     // The size on the wire.
  ReduceSpec reduce{};  // If `combine` is null, the bytes are just copied.
};

// Transfers that run concurrently. The step ends when all have finished and the step before it has
// ended. Sends to one peer run in the order in which they are listed, as do receives from one peer.
// Two more rules order the transfers of a step, at the granularity of elements:
//   - A chained receive never overtakes the previous receive.
//   - A receive never overtakes the step's only send, if it overwrites the data being sent.
struct Step {
  std::span<const Send> sends{};
  std::span<const Receive> receives{};
  ConstBytes copyFrom{};  // A local copy.
  std::byte* copyTo = nullptr;

  // The schedule resumes once no more than this many steps, this one included, have yet to end. It
  // must be 0 in the last step.
  size_t overlap = 0;
};

// A lazy sequence of Steps. What a Step points to is valid until the step has ended.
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
