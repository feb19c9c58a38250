// The all_reduce of one host: its one-shot schedule, and the engine's path for a caller that waits.

#include <gtest/gtest.h>

#include <latch>
#include <numeric>

#include "host/spin_backoff.h"
#include "host/yield_policy.h"
#include "support.h"

namespace multiworld::testing {
namespace {

using AllReduceTest = OverEitherTransport;

collectives::Call sumOf(Bytes data, DType dtype = DType::kInt32) {
  return {collectives::Kind::kAllReduce, dtype, Reduction::kSum, -1, data};
}

std::optional<Failure> runAndWait(const Epoch& epoch, collectives::Call call) {
  return outcomeOf(epoch, epoch.host().runSynchronous(std::move(call), kForever));
}

TEST(OneShot, TakesOneStepWithEveryPeer) {
  float value = 0;
  const collectives::Call call = sumOf(bytesOf(value), DType::kFloat32);
  for (int size = 2; size <= collectives::kMaxOneShotRanks; ++size) {
    collectives::Schedule schedule = scheduleFor(call, {size - 1, size, /*oneHost=*/true});
    const collectives::Step* step = schedule.next();
    EXPECT_EQ(std::ssize(step->sends), size - 1);
    ASSERT_EQ(std::ssize(step->receives), size - 1);
    for (const auto& receive : step->receives)
      std::fill_n(receive.into, receive.bytes, std::byte{});
    std::ranges::copy(step->copyFrom, step->copyTo);
    EXPECT_EQ(schedule.next(), nullptr);
  }
}

TEST(OneShot, AddsInTheOrderOfRanksOnEveryRank) {
  const std::array inputs{1e8F, 3.0F, -1e8F, 0.25F, 1e-3F};
  runWorld({.name = "w", .size = 5, .heartbeatTimeout = kTestTimeout}, [&](World& world) {
    float value = inputs.at(world.epoch()->rank());
    EXPECT_EQ(runAndWait(*world.epoch(), sumOf(bytesOf(value), DType::kFloat32)), std::nullopt);
    EXPECT_EQ(value, std::accumulate(inputs.begin(), inputs.end(), 0.0F));
  });
}

TEST_P(AllReduceTest, SynchronousCallsMixWithPendingOperations) {
  for (const int size : {1, 2, 3}) {
    runWorld(ofSize(size), [size](World& world) {
      const auto epoch = world.epoch();
      for (int round = 0; round < 60; ++round) {
        std::vector<int> values(size_t{1} << round % 17, 1);
        const bool hasEarlier = round % 3 == 0;
        if (hasEarlier) epoch->host().run(sumOf(bytesIn(values)), kForever);
        ASSERT_EQ(runAndWait(*epoch, sumOf(bytesIn(values))), std::nullopt);
        ASSERT_TRUE(values == std::vector(values.size(), hasEarlier ? size * size : size));
      }
    });
  }
}

// Synchronous calls do not call the Progress thread, which must still serve the peer.
TEST_P(AllReduceTest, AMemberStillReceivesWhileIdleAfterSynchronousCalls) {
  std::latch sent(1);
  runWorld(ofSize(2), [&](World& world) {
    const auto epoch = world.epoch();
    std::vector<int> message(200000);  // Eager, and larger than a ring.
    for (int round = 0; round < 3; ++round) {
      int value = 0;
      for (int i = 0; i < 200; ++i)
        EXPECT_EQ(runAndWait(*epoch, sumOf(bytesOf(value))), std::nullopt);
      if (epoch->rank() == 1 && round == 2) sent.wait();
      EXPECT_EQ(outcomeOf(*epoch,
                          post(*epoch, epoch->rank() == 0, 1 - epoch->rank(), 0, bytesIn(message))),
                std::nullopt);
    }
    if (epoch->rank() == 0) sent.count_down();
  });
}

TEST(YieldPolicy, SeesWhetherTheCoreIsShared) {
  host::YieldPolicy policy;
  const Time now = Clock::now();
  EXPECT_FALSE(policy.hasCoreToItself());
  for (int yield = 0; yield < 100; ++yield) policy.onYield(now, now + 1us);
  EXPECT_TRUE(policy.hasCoreToItself());
  for (int yield = 0; yield < 100; ++yield) {
    policy.onYield(now, now + (yield % 4 == 0 ? 5us : 1us));
    EXPECT_FALSE(policy.hasCoreToItself());
  }
}

// Returns how many of 10,000 calls spin, if one spin in `period` fails.
int spinsWithFailuresEvery(int period) {
  host::SpinBackoff backoff;
  int spins = 0;
  for (int call = 0; call < 10000; ++call) {
    if (backoff.shouldSpin()) backoff.onSpin(++spins % period != 0);
  }
  return spins;
}

TEST(SpinBackoff, StopsOnlySpinsThatOftenFail) {
  EXPECT_LT(spinsWithFailuresEvery(1), 100);
  EXPECT_GT(spinsWithFailuresEvery(50), 9500);
  EXPECT_LT(spinsWithFailuresEvery(2), 300);
}

INSTANTIATE_TEST_SUITE_P(SharedMemory, AllReduceTest, ::testing::Bool());

}  // namespace
}  // namespace multiworld::testing
