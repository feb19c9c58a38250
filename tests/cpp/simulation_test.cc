// MULTIWORLD_SEEDS=first:count runs other seeds; a count of 1 replays one with a trace.

#include "simulation.h"

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

namespace multiworld::simulation {
namespace {

void injectFault(Simulation& world) {
  const int count = static_cast<int>(world.nodes().size());
  // Prefer the lowest ranks, because they coordinate.
  const auto pick = [&] {
    const View& view = *world.latest();
    if (world.below(2) == 0) return static_cast<int>(world.below(count));
    return static_cast<int>(view.members[world.below(std::min(view.size(), 2))].id) - 1;
  };
  const int victim = pick();
  switch (world.below(12)) {
    case 0:
    case 1: return world.crash(victim);
    case 2: return world.leave(victim);
    case 3: return world.pause(victim, world.upTo(5 * kHeartbeatTimeout));
    case 4: return world.cut(victim, pick());
    case 5:  // A one-way partition: the victim can only send, or only receive.
      for (int other = 0, deaf = static_cast<int>(world.below(2)); other < count; ++other) {
        deaf != 0 ? world.cut(other, victim) : world.cut(victim, other);
      }
      return;
    case 6:  // A two-way partition.
      for (int inside = 0, edge = 1 + static_cast<int>(world.below(std::min(count, 16)));
           inside < edge; ++inside) {
        for (int outside = edge; outside < count; ++outside) {
          world.cut(inside, outside);
          world.cut(outside, inside);
        }
      }
      return;
    case 7: return world.addNewcomer();
    case 8: return world.setStore(world.below(2) == 0);
    case 9: return world.heal();
    case 10:
      world.nodes()[victim]->hung = world.below(4) == 0;
      for (int node = 0; node < count; ++node) world.callRegroup(node);
      return;
    default: return world.setLatency(world.upTo(kHeartbeatTimeout / 4));
  }
}

// Most faults end the chance of a restore for good, so these are mostly the ones that do not.
void injectStoreFault(Simulation& world) {
  const int count = static_cast<int>(world.nodes().size());
  switch (world.below(11)) {
    case 0:
    case 1:
    case 2: return world.emptyStore();
    case 3: return world.delayNextRestore();
    case 4: return world.setStore(world.below(2) == 0);
    case 5: return world.addNewcomer();
    case 6:  // Long enough for the others to go on without it.
      return world.pause(static_cast<int>(world.below(count)), world.upTo(10 * kHeartbeatTimeout));
    case 7: return world.heal();
    case 8: return world.leave(static_cast<int>(world.latest()->members[0].id) - 1);
    default: return injectFault(world);
  }
}

struct Outcome {
  std::optional<std::string> problem;
  uint64_t epochs = 0;
  uint64_t fingerprint = 0;
  uint64_t restores = 0;
};

Outcome runFaults(Simulation& world, uint64_t maxFaults, void (*inject)(Simulation&)) {
  for (uint64_t faults = 1 + world.below(maxFaults); faults > 0; --faults) {
    inject(world);
    // The next fault comes in the middle of the regroup, around the next timeout, or later.
    const Duration pauses[] = {15ms, 15ms, kHeartbeatTimeout / 2, 4 * kHeartbeatTimeout};
    world.runFor(world.below(4) == 0 ? kHeartbeatTimeout + world.upTo(15ms)
                                     : world.upTo(pauses[world.below(4)]));
  }
  world.heal();
  world.runFor(45 * kHeartbeatTimeout);
  return {world.violation() ? world.violation() : world.stall(), world.latest()->epoch,
          world.fingerprint(), world.restores()};
}

Outcome simulate(uint64_t seed, int size, Bug bug = Bug::kNone) {
  const int minSize = seed % 7 == 0 ? (size + 1) / 2 : 1;
  Simulation world(seed, size, seed % 2 == 0 ? Arbiter::kStore : Arbiter::kMajority, minSize, bug);
  return runFaults(world, 12, injectFault);
}

Outcome simulateStoreLoss(uint64_t seed, int size, Bug bug = Bug::kNone) {
  Simulation world(seed, size, Arbiter::kStore, 1, bug);
  return runFaults(world, 24, injectStoreFault);
}

// Worlds with a max_size, with keep_ranks, or with both, whose spares meet the faults too.
Outcome simulateSpares(uint64_t seed, int size, Bug bug) {
  const int maxSize = seed % 5 == 0 ? 0 : size + static_cast<int>(seed % 3 / 2);
  Simulation world(seed, size, seed % 2 == 0 ? Arbiter::kStore : Arbiter::kMajority,
                   seed % 11 == 0 ? size : 1, bug, maxSize, seed % 5 < 3);
  // In a world without a max_size, most spares bring their own.
  const int ownMaxSize = maxSize == 0 && seed % 20 != 0 ? size : 0;
  for (uint64_t spares = 1 + world.below(4); spares > 0; --spares) {
    world.addNewcomer({ownMaxSize, world.below(3)});
  }
  world.runFor(world.upTo(2 * kHeartbeatTimeout));
  return runFaults(world, 12, injectFault);
}

int sizeFor(uint64_t seed) {
  return seed % 100 == 99 ? 9 + static_cast<int>(seed / 100 % 40)
                          : 2 + static_cast<int>(seed / 2 % 7);
}

// Runs the chosen seeds. `progress` counts the events that the faults are meant to cause.
void runSeeds(Outcome (*run)(uint64_t, int, Bug), uint64_t Outcome::* progress,
              unsigned long count) {
  unsigned long first = 0;
  if (const char* seeds = std::getenv("MULTIWORLD_SEEDS")) {
    ASSERT_EQ(std::sscanf(seeds, "%lu:%lu", &first, &count), 2);
  }
  tracing = count == 1;
  uint64_t events = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const Outcome outcome = run(seed, sizeFor(seed), Bug::kNone);
    ASSERT_EQ(outcome.problem, std::nullopt) << "replay with MULTIWORLD_SEEDS=" << seed << ":1";
    events += outcome.*progress;
  }
  EXPECT_TRUE(count < 100 || events > count / 2) << "the faults must have an effect";
  std::printf("%lu seeds, %lu events\n", count, events);
}

TEST(Simulation, IsSafeAndLiveUnderFaults) {
  runSeeds(simulate, &Outcome::epochs, 5000);
}

TEST(Simulation, IsSafeAndLiveThoughTheStoreLosesTheRecord) {
  runSeeds(simulateStoreLoss, &Outcome::restores, 1500);
}

TEST(Simulation, IsSafeAndLiveWithSparesAndKeptRanks) {
  runSeeds(simulateSpares, &Outcome::epochs, 1500);
}

TEST(Simulation, IsSafeAndLiveInLargeWorlds) {
  for (const int size : {128, 1024}) {
    for (uint64_t seed = 0; seed < (size == 1024 ? 2U : 8U); ++seed) {
      EXPECT_EQ(simulate(seed, size).problem, std::nullopt) << size << " members, seed " << seed;
    }
  }
}

TEST(Simulation, IsDeterministic) {
  EXPECT_EQ(simulate(7, 5).fingerprint, simulate(7, 5).fingerprint);
  EXPECT_NE(simulate(7, 5).fingerprint, simulate(9, 5).fingerprint);
}

void findBug(Outcome (*run)(uint64_t, int, Bug), Bug bug, uint64_t seed = 0) {
  while (!run(seed, sizeFor(seed), bug).problem.value_or("").starts_with("there are two views")) {
    ASSERT_LT(++seed, 100000U) << "bug " << static_cast<int>(bug) << " went unnoticed";
  }
  std::printf("bug %d: two views at seed %lu\n", static_cast<int>(bug), seed);
}

TEST(Simulation, FindsPlantedBugs) {
  for (const Bug bug : {Bug::kDeadAbstain, Bug::kAcceptorsForget, Bug::kStoreDoesNotCompare}) {
    findBug(simulate, bug);
  }
}

TEST(Simulation, FindsPlantedBugsInRestoringTheRecord) {
  for (const Bug bug : {Bug::kDeadAbstain, Bug::kProposersForget, Bug::kProposersAbstain}) {
    findBug(simulateStoreLoss, bug);
  }
  // This one takes two losses and a late write, so the search starts near a seed that has them.
  findBug(simulateStoreLoss, Bug::kRestoreWithoutClaim, 4000);
}

// Rank 0's claim is slow. Meanwhile rank 1 puts the record back, the others go on without rank 0,
// and the store is lost again. The claim then succeeds, on confirmations that are out of date.
Outcome simulateSlowClaim(uint64_t seed, Bug bug) {
  Simulation world(seed, 3, Arbiter::kStore, 1, bug);
  world.delayNextClaim(5 * kHeartbeatTimeout);
  world.emptyStore();
  world.reportMissingRecord(0);
  world.runFor(50ms);
  world.reportMissingRecord(1);
  world.runFor(50ms);
  world.pause(0, 6 * kHeartbeatTimeout);
  for (const int other : {1, 2}) {
    world.cut(0, other);
    world.cut(other, 0);
  }
  world.runFor(5 * kHeartbeatTimeout - 100ms);
  EXPECT_EQ(world.latest()->epoch, 1U);
  world.emptyStore();
  world.runFor(10 * kHeartbeatTimeout);
  world.heal();
  world.runFor(45 * kHeartbeatTimeout);
  return {world.violation() ? world.violation() : world.stall()};
}

TEST(Simulation, TheMembersMustConfirmAgainAfterTheClaim) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    EXPECT_EQ(simulateSlowClaim(seed, Bug::kNone).problem, std::nullopt) << seed;
    EXPECT_EQ(simulateSlowClaim(seed, Bug::kRestoreWithoutSecondRound).problem,
              "there are two views of epoch 1")
        << seed;
  }
}

TEST(Simulation, ARestoreCostsEachMemberTwoMessages) {
  Simulation world(1, 1024, Arbiter::kStore);
  world.emptyStore();
  world.runFor(5 * kHeartbeatTimeout);
  EXPECT_EQ(world.restores(), 1U);
  EXPECT_EQ(world.nodes()[0]->cost.storeCalls, 6U);
  EXPECT_EQ(world.nodes()[0]->cost.messages, 2U * 1023);
  EXPECT_EQ(world.nodes()[1023]->cost.messages, 2U);
}

// Prints the cost of a regroup after rank 0 dies: the mean per member, and the coordinator's.
TEST(Simulation, TheCostPerMemberGrowsNoFasterThanLogN) {
  std::printf("arbiter   members messages  watches  store calls  coordinator's sends\n");
  for (const Arbiter arbiter : {Arbiter::kStore, Arbiter::kMajority}) {
    double perLevel = 1e9;
    for (const int levels : {4, 7, 10}) {
      const int size = 1 << levels;
      Simulation world(1, size, arbiter);
      world.crash(0);
      world.runFor(kHeartbeatTimeout / 4);
      ASSERT_EQ(world.latest()->size(), size - 1);
      ASSERT_EQ(world.stall(), std::nullopt);
      Cost total;
      for (const auto& node : world.nodes()) {
        total = {total.messages + node->cost.messages, total.watches + node->cost.watches,
                 total.storeCalls + node->cost.storeCalls};
      }
      const auto mean = [size](uint64_t sum) { return static_cast<double>(sum) / (size - 1); };
      std::printf("%-9s %7d %8.1f %8.1f %12.4f %20lu\n", nameOf(arbiter).data(), size,
                  mean(total.messages), mean(total.watches), mean(total.storeCalls),
                  world.nodes()[1]->cost.messages);
      const double cost = mean(total.messages + total.watches + total.storeCalls) / levels;
      EXPECT_LE(cost, std::exchange(perLevel, cost));
    }
  }
}

}  // namespace
}  // namespace multiworld::simulation
