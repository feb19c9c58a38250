#pragma once

// A collective is a coroutine that yields Steps. It reads like blocking code but does no I/O, so an
// engine can run it a piece at a time, from any thread, and drop it half way.

#include <coroutine>
#include <span>
#include <utility>

#include "base/bytes.h"
#include "collectives/kernels.h"

namespace multiworld::collectives {

struct Send {
  int peer = 0;
  ConstBytes data{};

  // Its receiver only copies it, and this rank is busy receiving too. One copy by the receiver then
  // beats two that run side by side.
  bool zeroCopy = false;
};

// How incoming elements are combined with local ones as they arrive.
struct ReduceSpec {
  Combine combine = nullptr;
  const std::byte* operand = nullptr;
  uint8_t incomingSize = 1;  // These three are the sizes of an element.
  uint8_t operandSize = 1;
  uint8_t resultSize = 1;
  bool incomingFirst = false;  // Two ranks that compute the same result use the same order.
  int divisor = 1;
};

struct Receive {
  int peer = 0;
  std::byte* into = nullptr;
  size_t bytes = 0;   // As sent.
  ReduceSpec fold{};  // Without one, the bytes are copied.
};

// Transfers that run at the same time, with at most one send to and one receive from each peer. The
// step is over when all are. Two rules order them, byte for byte:
//   - A folding receive stays behind the receive before it, whose result it may use.
//   - A step's only receive stays behind its only send, if it overwrites that data.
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

  // Null after the last.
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
