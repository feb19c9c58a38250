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

  void onYield(Time before, Time after) {
    if (after - before < kSlowYield) return;
    const bool recurs = before < backoffEnd_ + std::max(backoff_, 5 * kSlowYield);
    backoff_ = recurs ? std::min(4 * backoff_, kMaxYieldBackoff) : kSlowYield;
    backoffEnd_ = after + backoff_;
  }

 private:
  Duration backoff_{};
  Time backoffEnd_;
};

}  // namespace multiworld::host
