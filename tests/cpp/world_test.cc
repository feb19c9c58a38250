// The whole core, with threads for members, so that sanitizers can see all of it.

#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <numeric>
#include <random>

#include "support.h"

namespace multiworld::testing {
namespace {

using collectives::Call;
using collectives::Kind;

class WorldTest : public ::testing::TestWithParam<bool> {
 protected:
  static Options ofSize(int size) {
    return {.name = "w", .size = size, .sharedMemory = GetParam(), .heartbeatTimeout = kPatience};
  }
};

std::optional<Failure> run(const Epoch& epoch, Call call) {
  return outcomeOf(epoch, *epoch.host().run(std::move(call), kForever));
}

TEST_P(WorldTest, CollectivesAreRightAtAnySizeAndRoot) {
  for (const int size : {1, 2, 3, 5, 6, 11}) {
    runWorld(ofSize(size), [size](World& world) {
      const auto epoch = world.epoch();
      std::mt19937 chance(size);
      for (int round = 0; round < 24; ++round) {
        const int root = static_cast<int>(chance() % size);
        const Kind kind = std::array{Kind::kAllReduce, Kind::kReduce, Kind::kBroadcast}[round % 3];
        std::vector<int> values(chance() % (1U << chance() % 18));
        std::iota(values.begin(), values.end(), epoch->rank());
        ASSERT_EQ(run(*epoch, {kind, DType::kInt32,
                               kind == Kind::kBroadcast ? Reduction::kNone : Reduction::kSum,
                               kind == Kind::kAllReduce ? -1 : root, bytesIn(values)}),
                  std::nullopt);
        const bool summed =
            kind == Kind::kAllReduce || (kind == Kind::kReduce && root == epoch->rank());
        const int owner = kind == Kind::kBroadcast ? root : epoch->rank();
        for (int i = 0; i < std::ssize(values); ++i) {
          ASSERT_EQ(values[i], summed ? size * i + size * (size - 1) / 2 : i + owner);
        }
      }
    });
  }
}

TEST_P(WorldTest, MembersThatDialEachOtherAtOnceGetOneLink) {
  for (int trial = 0; trial < 50; ++trial) {
    std::latch ready(2);
    runWorld(ofSize(2), [&](World& world) {
      const auto epoch = world.epoch();
      int mine = epoch->rank();
      int theirs = -1;
      const auto message = [&](bool outgoing, int& value) {
        auto made = std::make_shared<transport::Message>(outgoing, 1 - epoch->rank(), 0,
                                                         DType::kInt32, bytesOf(value));
        epoch->host().post(made, kForever);
        return made;
      };
      ready.arrive_and_wait();
      const auto send = message(true, mine);
      EXPECT_EQ(outcomeOf(*epoch, *message(false, theirs)), std::nullopt);
      EXPECT_EQ(outcomeOf(*epoch, *send), std::nullopt);
      EXPECT_EQ(theirs, 1 - mine);
    });
  }
}

TEST_P(WorldTest, AnAbortAtAnyMomentEndsInAnErrorAndNeverInWrongData) {
  for (int trial = 0; trial < 30; ++trial) {
    runWorld(ofSize(4), [trial](World& world) {
      const auto epoch = world.epoch();
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(trial * 100us);
        if (epoch->rank() == 2) world.abort("");
      });
      for (;;) {
        std::vector<int> values(50000, 1);
        const auto failure =
            run(*epoch, {Kind::kAllReduce, DType::kInt32, Reduction::kSum, -1, bytesIn(values)});
        if (failure) {
          EXPECT_EQ(*failure, (Failure{Cause::kAborted, {2}, "rank 2 aborted it"}));
          return;
        }
        ASSERT_EQ(std::ranges::count(values, 4), std::ssize(values));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(SharedMemory, WorldTest, ::testing::Bool());

}  // namespace
}  // namespace multiworld::testing
