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

struct Outcome {
  std::optional<std::string> problem;
  uint64_t epochs = 0;
  uint64_t fingerprint = 0;
};

Outcome simulate(uint64_t seed, int size, Bug bug = Bug::kNone) {
  const int minSize = seed % 7 == 0 ? (size + 1) / 2 : 1;
  Simulation world(seed, size, seed % 2 == 0 ? Arbiter::kStore : Arbiter::kMajority, minSize, bug);
  for (uint64_t faults = 1 + world.below(12); faults > 0; --faults) {
    injectFault(world);
    // The next fault comes in the middle of the regroup, around the next timeout, or later.
    const Duration pauses[] = {15ms, 15ms, kHeartbeatTimeout / 2, 4 * kHeartbeatTimeout};
    world.runFor(world.below(4) == 0 ? kHeartbeatTimeout + world.upTo(15ms)
                                     : world.upTo(pauses[world.below(4)]));
  }
  world.heal();
  world.runFor(45 * kHeartbeatTimeout);
  return {world.violation() ? world.violation() : world.stall(), world.latest()->epoch,
          world.fingerprint()};
}

int sizeFor(uint64_t seed) {
  return seed % 100 == 99 ? 9 + static_cast<int>(seed / 100 % 40)
                          : 2 + static_cast<int>(seed / 2 % 7);
}

TEST(Simulation, IsSafeAndLiveUnderFaults) {
  unsigned long first = 0;
  unsigned long count = 5000;
  if (const char* seeds = std::getenv("MULTIWORLD_SEEDS")) {
    ASSERT_EQ(std::sscanf(seeds, "%lu:%lu", &first, &count), 2);
  }
  tracing = count == 1;
  uint64_t epochs = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const Outcome outcome = simulate(seed, sizeFor(seed));
    ASSERT_EQ(outcome.problem, std::nullopt) << "replay with MULTIWORLD_SEEDS=" << seed << ":1";
    epochs += outcome.epochs;
  }
  EXPECT_TRUE(count < 100 || epochs > count / 2) << "the faults must make the worlds regroup";
  std::printf("%lu seeds, %lu epochs\n", count, epochs);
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

TEST(Simulation, FindsPlantedBugs) {
  for (const Bug bug : {Bug::kDeadAbstain, Bug::kAcceptorsForget, Bug::kStoreDoesNotCompare}) {
    uint64_t seed = 0;
    while (!simulate(seed, sizeFor(seed), bug)
                .problem.value_or("")
                .starts_with("there are two views")) {
      ASSERT_LT(++seed, 100000U) << "bug " << static_cast<int>(bug) << " went unnoticed";
    }
    std::printf("bug %d: two views at seed %lu\n", static_cast<int>(bug), seed);
  }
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
