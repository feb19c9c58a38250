// Scripted runs of the simulation, in which a spare must be admitted by one particular regroup.

#include <gtest/gtest.h>

#include "membership/gossip.h"
#include "simulation.h"

namespace multiworld::simulation {
namespace {

// A full world with three spares. The second to come has the lowest order, and then the third.
struct FullWorld : Simulation {
  FullWorld(uint64_t seed, int size, bool keepRanks = false)
      : Simulation(seed, size, seed % 2 == 0 ? Arbiter::kStore : Arbiter::kMajority, 1, Bug::kNone,
                   size, keepRanks),
        first(size + 1),
        second(size + 2) {
    for (const uint64_t order : {30, 10, 20}) addNewcomer({.order = order});
    runFor(2 * kHeartbeatTimeout);
    EXPECT_EQ(latest()->epoch, 0U);
  }

  int rankOf(int node) const { return latest()->rankOf(nodes()[node]->info.id); }

  void expectEpoch(uint64_t epoch, int size) const {
    EXPECT_EQ(violation(), std::nullopt);
    EXPECT_EQ(latest()->epoch, epoch);
    EXPECT_EQ(latest()->size(), size);
  }

  const int first;
  const int second;
};

TEST(Spares, TheRegroupThatDropsAnyMemberAdmitsTheFirst) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const int size = seed < 20 ? 4 : 40;
    const int victim = static_cast<int>(seed / 4 % 4);
    const bool freezes = seed / 2 % 2 == 0;
    FullWorld world(seed, size, true);
    freezes ? world.pause(victim, 60 * kHeartbeatTimeout) : world.crash(victim);
    // A few round trips after the loss is detected. No timer of the protocol is that short.
    world.runFor((freezes ? kHeartbeatTimeout : Duration()) + 50ms);
    world.expectEpoch(1, size);
    EXPECT_EQ(world.rankOf(world.first), victim);
  }
}

TEST(Spares, OutlastEveryMemberThatTheyFirstAsked) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    FullWorld world(seed, 3);
    for (int victim = 0; victim < 3; ++victim) {
      world.crash(victim);
      world.runFor(50ms);
      world.expectEpoch(victim + 1, 3);
    }
    EXPECT_EQ(world.rankOf(world.first), 0);
    EXPECT_EQ(world.rankOf(world.second), 1);
  }
}

// The second spare may learn of the new view, and ask the first, before the first has learned of
// it.
TEST(Spares, AreKnownAtOnceToOneThatHasJustBeenAdmitted) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    FullWorld world(seed, 3, true);
    world.crash(0);
    world.runFor(50ms);
    world.expectEpoch(1, 3);
    EXPECT_EQ(world.nodes()[world.first]->protocol.joiners().spares(3).size(), 2U);
  }
}

TEST(Spares, OneThatHasJustDiedOrFrozenIsPassedOver) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    FullWorld world(seed, 3);
    const bool freezes = seed / 2 % 2 == 0;
    freezes ? world.pause(world.first, 5 * kHeartbeatTimeout) : world.crash(world.first);
    world.crash(static_cast<int>(seed / 4));
    world.runFor((freezes ? kMinSparePollTimeout : Duration()) + 50ms);
    world.expectEpoch(1, 3);
    EXPECT_EQ(world.rankOf(world.second), 2);
  }
}

TEST(Spares, AFrozenOneIsWaitedForOnlyOnceAndKeepsItsTurn) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    FullWorld world(seed, 4);
    world.pause(world.first, 2 * kHeartbeatTimeout);
    world.crash(0);
    world.runFor(kMinSparePollTimeout + 50ms);
    world.crash(1);
    world.runFor(50ms);
    world.expectEpoch(2, 4);

    world.addNewcomer({.order = 15});
    world.runFor(3 * kHeartbeatTimeout);
    world.crash(2);
    world.runFor(50ms);
    world.expectEpoch(3, 4);
    EXPECT_EQ(world.rankOf(world.first), 3);
  }
}

TEST(Spares, KnowWhenAllMembersAreDeadAndNotJustSilent) {
  FullWorld world(0, 2);
  const MembershipNode& spare = world.nodes()[world.first]->protocol;
  EXPECT_TRUE(spare.isSpare());
  for (const int member : {0, 1}) world.pause(member, 3 * kHeartbeatTimeout);
  world.runFor(2 * kHeartbeatTimeout);
  EXPECT_TRUE(spare.hasLostAllMembers());
  EXPECT_FALSE(spare.areAllMembersDead());
  world.runFor(3 * kHeartbeatTimeout);
  EXPECT_FALSE(spare.hasLostAllMembers());
  for (const int member : {0, 1}) world.crash(member);
  world.runFor(10ms);
  EXPECT_TRUE(spare.hasLostAllMembers());
  EXPECT_TRUE(spare.areAllMembersDead());
}

TEST(Spares, CountAsWaitingOnceEachAndOnlyWhereThereIsRoom) {
  GossipState state(0, 4);
  state.merge({.pendingJoins = {{0, 1, 0, {4, 4, 4}}, {1, 1, 0, {4, 4, 4}}}}, 0);
  EXPECT_EQ(state.waiting(), 0);
  state.merge({.departed = {3}}, 0);
  EXPECT_EQ(state.waiting(), 1);
  state.merge({Failure{Cause::kExited, {1}, ""}}, 0);
  EXPECT_EQ(state.waiting(), 2);

  // A newcomer without a max_size comes first, and takes one of the three places.
  GossipState mixed(0, 2);
  mixed.merge({.pendingJoins = {{0, 1, 1, {5, 5, 5}}, {1, 1, 0, {5, 5, 5}}}}, 0);
  EXPECT_EQ(mixed.waiting(), 3);
}

}  // namespace
}  // namespace multiworld::simulation
