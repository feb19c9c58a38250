#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "base/clock.h"

namespace multiworld::transport {

// Decides whether one-way traffic is written into a ring with non-temporal stores.
//
// The ring's cache lines then all belong to the reader. If the two cores share a cache, ordinary
// stores are about twice as fast. If they are on different dies, taking each line back is about
// twice as slow as going through memory. Neither the processor's model nor a virtual machine's
// topology tells which is the case, and threads move. So the writer times its copies, and now and
// then tries the kind of store that it does not prefer.
class StorePolicy {
 public:
  static constexpr unsigned kTrialPeriod = 128;

  bool nextIsNonTemporal() {
    // The margin is for the reader, which must fetch non-temporal data from memory.
    const bool preferred = cost_[0] > 1.5 * cost_[1];
    return ++copies_ % kTrialPeriod == 2 ? !preferred : preferred;
  }

  // An estimate falls at once and rises slowly, because an interrupt only ever adds time.
  void onCopy(bool nonTemporal, size_t bytes, Duration time) {
    double& cost = cost_.at(nonTemporal ? 1 : 0);
    const double ticks = static_cast<double>(std::max<Duration::rep>(time.count(), 1));
    cost = std::min(ticks / static_cast<double>(bytes), 1.25 * cost);
  }

 private:
  static constexpr double kUnknown = std::numeric_limits<double>::infinity();

  std::array<double, 2> cost_{kUnknown, kUnknown};  // Per byte: ordinary, then non-temporal.
  unsigned copies_ = 0;
};

}  // namespace multiworld::transport
