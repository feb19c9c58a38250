#pragma once

#include <algorithm>

#include "base/timing.h"

namespace multiworld::host {

// Judges whether yielding the core pays. Among threads that wait as we do, it is the quickest way
// to take turns. But one that computes keeps the core for a whole time slice, while a sleeper that
// is woken takes it back at once. So a slow yield starts a holiday, which grows while they recur.
class YieldPolicy {
 public:
  bool pays(Time now) const { return now >= holidayEnd_; }

  void onYield(Time before, Time after) {
    if (after - before < kSlowYield) return;
    const bool recurs = before < holidayEnd_ + std::max(holiday_, 5 * kSlowYield);
    holiday_ = recurs ? std::min(4 * holiday_, kMaxYieldBackoff) : kSlowYield;
    holidayEnd_ = after + holiday_;
  }

 private:
  Duration holiday_{};
  Time holidayEnd_;
};

}  // namespace multiworld::host
