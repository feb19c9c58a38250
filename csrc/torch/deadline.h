#pragma once

#include <algorithm>
#include <chrono>

#include "base/text.h"
#include "base/timing.h"
#include "torch/errors.h"
#include "torch/hooks.h"

namespace multiworld {

// The time limit of one call that may wait several times. Its waits can be interrupted by Ctrl-C.
class Deadline {
 public:
  // As in c10d, zero means no limit. A negative timeout has passed already.
  explicit Deadline(std::chrono::milliseconds timeout = {})
      : span_(timeout.count() == 0 ? kForever : fromMilliseconds(std::max(timeout, 0ms))),
        deadline_(deadlineIn(span_)) {
    hooks.onCall();
  }

  // Repeats `waitUntil(time)` until it returns true. Throws WaitTimeout. On Ctrl-C it calls
  // `onInterrupt`, and then throws the interrupt's exception.
  void await(const auto& waitUntil, const auto& onInterrupt) const {
    while (!waitUntil(std::min(deadline_, deadlineIn(kInterruptPeriod)))) {
      if (Clock::now() >= deadline_) {
        throw WaitTimeout(concat("the wait timed out after ", describe(span_),
                                 "; the operation is still pending"));
      }
      try {
        hooks.interrupt();
      } catch (...) {
        onInterrupt();
        throw;
      }
    }
  }

  void await(const auto& waitUntil) const {
    await(waitUntil, [] {});
  }

 private:
  Duration span_;
  Time deadline_;
};

}  // namespace multiworld
