#include "membership/stall_detector.h"

#include <algorithm>

#include "base/timing.h"

namespace multiworld {
namespace {

using State = Activity::State;

// A longer gap between two steps means that this process was stopped, perhaps with its whole job.
constexpr int kMaxPeriodsPerStep = 4;

bool isSame(const Activity& a, const Activity& b) {
  return a.called == b.called && a.state == b.state;
}

// The ranks that hold up the rest and are not paused.
std::vector<int> awaitedRanks(const std::vector<Activity>& all, bool isBroken) {
  const bool isRegrouping = std::ranges::count(all, State::kRegrouping, &Activity::state) > 0;
  const auto [lowest, highest] = std::ranges::minmax(all, {}, &Activity::called);
  // Nobody waits for a collective of a broken epoch.
  const bool isUneven = !isBroken && lowest.called < highest.called;
  std::vector<int> ranks;
  for (const Activity& each : all) {
    const bool isBehind = isRegrouping || (isUneven && each.called == lowest.called);
    if (isBehind && each.state == State::kRunning) ranks.push_back(each.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

Duration StallLimits::period() const {
  return std::max(std::min(timeout, warnAfter) / kStallChecksPerTimeout, kMinStallCheckPeriod);
}

StallDetector::Actions StallDetector::step(const StallLimits& limits, Activity own,
                                           std::vector<Activity> others, bool isBroken, Time now) {
  Actions actions;
  const bool isStill = previous_ && isSame(*previous_, own);
  if (!isStill) late_ = waited_ = warnedAt_ = {};
  if (own.state != reported_.state || (isStill && own.called != reported_.called)) {
    own.version = reported_.version + 1;
    actions.report = reported_ = own;
  }

  others.push_back(own);
  const std::vector<int> awaited = awaitedRanks(others, isBroken);
  Role role = awaited.empty() ? Role::kNone : Role::kWaiting;
  if (std::ranges::count(awaited, own.rank) > 0) role = Role::kAwaited;
  if (isStill && role == previousRole_ && role != Role::kNone) {
    (role == Role::kAwaited ? late_ : waited_) +=
        std::min(now - previousTime_, kMaxPeriodsPerStep * limits.period());
  }
  previous_ = own;
  previousTime_ = now;
  previousRole_ = role;

  actions.hasExpired = late_ >= limits.timeout;
  const bool warns = role == Role::kWaiting && own.state != State::kPaused;
  if (warns && waited_ >= std::max(limits.warnAfter, 2 * warnedAt_)) {
    actions.awaited = awaited;
    actions.waited = warnedAt_ = std::max(limits.warnAfter, 2 * warnedAt_);
  }
  return actions;
}

void StallDetector::onProgress() {
  late_ = waited_ = warnedAt_ = {};
  previousRole_ = Role::kNone;  // The progress may have come at the very end of this period.
}

}  // namespace multiworld
