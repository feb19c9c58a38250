#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "membership/gossip.h"

namespace multiworld {

struct StallLimits {
  Duration timeout = kForever;    // A member that keeps the others waiting this long expires.
  Duration warnAfter = kForever;  // A member that waits warns then, and whenever its wait doubles.

  // How often the detector must be run.
  Duration period() const;
};

// Finds a member whose program keeps the others waiting, within one epoch.
//
// A member reports its count of collectives once that has stood still for a period. The members at
// the lowest count are the ones that the rest wait for, and so are those that stay out of a
// regroup. Each member judges only itself. It alone knows for certain whether it has been paused or
// has made progress, so a late report can delay the verdict but cannot falsify it.
class StallDetector {
 public:
  struct Actions {
    std::optional<Activity> report;  // To gossip.
    bool hasExpired = false;
    std::vector<int> awaited;  // If not empty, warn that this member has `waited` for these ranks.
    Duration waited{};
  };

  // `own` is this member's activity now, and `others` are the latest reports of the other members.
  Actions step(const StallLimits& limits, Activity own, std::vector<Activity> others, bool isBroken,
               Time now);

  // Restarts this member's clocks, since its program has made progress without a collective.
  void onProgress();

 private:
  enum class Role : uint8_t { kNone, kWaiting, kAwaited };

  std::optional<Activity> previous_;  // At the previous step.
  Time previousTime_{};
  Role previousRole_ = Role::kNone;
  Activity reported_;
  // These count from the last change of this member's activity.
  Duration late_{};
  Duration waited_{};
  Duration warnedAt_{};
};

}  // namespace multiworld
