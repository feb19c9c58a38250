#pragma once

#include <algorithm>

#include "base/timing.h"

namespace multiworld::host {

// Decides whether a waiting thread should yield its core or sleep. Among threads that all wait,
// yielding is the fastest way to take turns. But a thread that computes keeps the core for a whole
// time slice, whereas a sleeper gets it back as soon as it is woken. So after a slow yield the
// waiter sleeps instead, and backs off for longer if slow yields recur.
class YieldPolicy {
 public:
  bool shouldYield(Time now) const { return now >= backoffEnd_; }

  // Whether the last yields have all returned at once, because no other thread wanted the core.
  bool hasCoreToItself() const { return quickYields_ == kEnoughQuickYields; }

  void onYield(Time before, Time after) {
    quickYields_ =
        after - before < kQuickYield ? std::min(quickYields_ + 1, kEnoughQuickYields) : 0;
    if (after - before < kSlowYield) return;
    const bool recurs = before < backoffEnd_ + std::max(backoff_, 5 * kSlowYield);
    backoff_ = recurs ? std::min(4 * backoff_, kMaxYieldBackoff) : kSlowYield;
    backoffEnd_ = after + backoff_;
  }

 private:
  // Longer than a system call, and shorter than a switch to another process and back.
  static constexpr Duration kQuickYield = std::chrono::nanoseconds(1500);
  static constexpr int kEnoughQuickYields = 16;

  int quickYields_ = 0;
  Duration backoff_{};
  Time backoffEnd_;
};

}  // namespace multiworld::host
