#include "membership/stall_detector.h"

#include <gtest/gtest.h>

#include <map>

#include "base/timing.h"

namespace multiworld {
namespace {

using State = Activity::State;

// Members whose detectors run in step, and whose gossip arrives at once.
struct Members {
  explicit Members(const std::vector<uint64_t>& counts) : detectors(counts.size()) {
    for (int rank = 0; std::cmp_less(rank, counts.size()); ++rank) {
      activities.push_back({.rank = rank, .called = counts[rank], .state = State::kRunning});
      gossip.emplace_back(rank, static_cast<int>(counts.size()));
    }
  }

  void run(Duration duration) {
    for (const Time end = now + duration; now < end; now += limits.period()) {
      for (const Activity& own : activities) {
        const auto actions =
            detectors[own.rank].step(limits, own, gossip[own.rank].activities(), isBroken, now);
        for (GossipState& each : gossip) {
          if (actions.report) each.merge({.activities = {*actions.report}}, 0);
        }
        if (actions.hasExpired) expired.insert(own.rank);
        if (own.rank == 0 && !actions.awaited.empty()) warnings[actions.waited] = actions.awaited;
      }
    }
  }

  StallLimits limits{.timeout = 10s, .warnAfter = 10s};
  std::vector<StallDetector> detectors;
  std::vector<Activity> activities;
  std::vector<GossipState> gossip;
  bool isBroken = false;
  Time now{};
  std::set<int> expired;
  std::map<Duration, std::vector<int>> warnings;  // Those of rank 0.
};

TEST(StallDetector, OnlyTheMembersFurthestBehindExpireWithinATenthAfterTheTimeout) {
  Members members({7, 5, 6, 5});
  members.run(10s);
  EXPECT_TRUE(members.expired.empty());
  members.run(1s);
  EXPECT_EQ(members.expired, std::set({1, 3}));
}

TEST(StallDetector, NobodyExpiresWhileNobodyWaits) {
  Members even({5, 5});
  even.run(100s);
  EXPECT_TRUE(even.expired.empty());

  Members broken({6, 5});
  broken.isBroken = true;
  broken.run(100s);
  EXPECT_TRUE(broken.expired.empty());
}

TEST(StallDetector, ProgressAndPausesRestartTheClock) {
  Members members({9, 5, 8});
  members.run(9s);
  ++members.activities[1].called;
  members.run(9s);
  members.activities[1].state = State::kPaused;
  members.warnings.clear();
  members.run(100s);
  EXPECT_TRUE(members.warnings.empty());
  members.activities[1].state = State::kRunning;
  members.run(9s);
  EXPECT_TRUE(members.expired.empty());
  members.run(2s);
  EXPECT_EQ(members.expired, std::set({1}));
}

TEST(StallDetector, AMemberThatTakesStepsWithoutCollectivesExpiresOnlyOnceItStops) {
  Members members({6, 5});
  for (int step = 0; step < 5; ++step) {
    members.detectors[1].onProgress();
    members.run(10s);
  }
  EXPECT_TRUE(members.expired.empty());
  members.run(1s);
  EXPECT_EQ(members.expired, std::set({1}));
}

TEST(StallDetector, AWaitThatGoesOnInARegroupCountsOnce) {
  Members members({6, 5});
  members.run(8s);
  members.isBroken = true;
  members.activities[0].state = State::kRegrouping;
  members.run(3s);
  EXPECT_EQ(members.expired, std::set({1}));
}

TEST(StallDetector, TimeInWhichTheJobWasStoppedDoesNotCount) {
  Members members({6, 5});
  members.run(2s);
  members.now += 1000s;
  members.run(2s);
  EXPECT_TRUE(members.expired.empty());
}

TEST(StallDetector, WithoutATimeoutAWaiterWarnsWheneverItsWaitHasDoubled) {
  Members members({6, 6, 5});
  members.limits.timeout = kForever;
  members.run(50s);
  EXPECT_TRUE(members.expired.empty());
  EXPECT_EQ(members.warnings,
            (std::map<Duration, std::vector<int>>{{10s, {2}}, {20s, {2}}, {40s, {2}}}));
}

TEST(StallDetector, ItsGossipSurvivesEncodingAndIsChecked) {
  const GossipUpdate update{.activities = {{2, 3, 99, State::kRegrouping}}, .excluded = {1}};
  EXPECT_EQ(GossipUpdate::decode(update.encode(), 3), update);
  EXPECT_THROW(GossipUpdate::decode(update.encode(), 2), ProtocolError);
}

}  // namespace
}  // namespace multiworld
