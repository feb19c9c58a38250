#pragma once

// How any Work of this backend waits, and reports an operation's error.

#include <algorithm>
#include <chrono>
#include <exception>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/operation.h"
#include "base/text.h"
#include "base/timing.h"
#include "torch/errors.h"
#include "torch/hooks.h"

namespace multiworld {

// The limit of one wait, which may be for several things.
class Deadline {
 public:
  // c10d's zero stands for no limit. Less is what remains of a deadline that has passed.
  explicit Deadline(std::chrono::milliseconds timeout = {})
      : span_(timeout.count() == 0 ? kForever : fromMilliseconds(std::max(timeout, 0ms))),
        deadline_(deadlineIn(span_)) {
    hooks.onCall();
  }

  // Repeats `waitUntil(time)` until it returns true. Throws WaitTimeout, or what Ctrl-C does, after
  // calling `onInterrupt`.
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

// The error of an operation that is done, as torch's callers expect it. Null for success.
inline std::exception_ptr errorOf(const Operation& operation) {
  try {
    if (operation.error()) std::rethrow_exception(operation.error());
    return nullptr;
  } catch (const BrokenWorld& broken) {
    return std::make_exception_ptr(BrokenWorldError(broken));
  } catch (...) {
    return std::current_exception();
  }
}

inline c10d::WorkResult resultOf(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
    return c10d::WorkResult::SUCCESS;
  } catch (const BrokenWorldError& failed) {
    return failed.broken.failure.cause == Cause::kTimeout ? c10d::WorkResult::TIMEOUT
                                                          : c10d::WorkResult::COMM_ERROR;
  } catch (...) {
    return c10d::WorkResult::UNKNOWN;
  }
}

}  // namespace multiworld
