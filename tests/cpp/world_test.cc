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

using WorldTest = OverEitherTransport;

// What rank `from` has for rank `to`.
std::vector<int> blockOf(int from, int to, size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 100 * from + to);
  return values;
}

using Blocks = std::vector<std::vector<int>>;

std::vector<Bytes> bytesInEach(Blocks& blocks) {
  std::vector<Bytes> all;
  for (auto& block : blocks) all.push_back(bytesIn(block));
  return all;
}

TEST_P(WorldTest, CollectivesAreRightAtAnySizeAndRoot) {
  for (const int size : {1, 2, 3, 6, 11}) {
    runWorld(ofSize(size), [size](World& world) {
      const auto epoch = world.epoch();
      std::mt19937 chance(size);
      for (int round = 0; round < 12; ++round) {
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

TEST_P(WorldTest, EveryBlockReachesItsOwner) {
  constexpr int kSize = 3;
  constexpr int kRoot = 1;
  runWorld(ofSize(kSize), [](World& world) {
    const auto epoch = world.epoch();
    const int rank = epoch->rank();
    for (const size_t count : {0, 3, 70001}) {
      Blocks sent;
      Blocks forMe;
      Blocks forRoot;
      for (int peer = 0; peer < kSize; ++peer) {
        sent.push_back(blockOf(rank, peer, count));
        forMe.push_back(blockOf(peer, rank, count));
        forRoot.push_back(blockOf(peer, kRoot, count));
      }
      const auto onRoot = [rank](Blocks& blocks) {
        return rank == kRoot ? bytesInEach(blocks) : std::vector<Bytes>();
      };
      const Blocks blank(kSize, std::vector<int>(count));
      const DType ints = DType::kInt32;
      Blocks traded = blank;
      Blocks allGathered = blank;
      Blocks gathered = blank;
      std::vector<int> scattered(count);
      std::vector<int> largest(count);
      const Bytes own = bytesIn(sent[kRoot]);

      // All are pending at once.
      std::vector<std::shared_ptr<Operation>> operations;
      for (const Call& call : std::initializer_list<Call>{
               {Kind::kAllToAll, ints, {}, -1, {}, bytesInEach(sent), bytesInEach(traded)},
               {Kind::kAllGather, ints, {}, -1, own, {}, bytesInEach(allGathered)},
               {Kind::kGather, ints, {}, kRoot, own, {}, onRoot(gathered)},
               {Kind::kScatter, ints, {}, kRoot, bytesIn(scattered), onRoot(sent)},
               {Kind::kReduceScatter, ints, Reduction::kMax, -1, bytesIn(largest),
                bytesInEach(sent)},
               {Kind::kBarrier}}) {
        operations.push_back(epoch->host().run(call, kForever));
      }
      for (const auto& operation : operations)
        EXPECT_EQ(outcomeOf(*epoch, operation), std::nullopt);
      EXPECT_TRUE(traded == forMe);
      EXPECT_TRUE(allGathered == forRoot);
      EXPECT_TRUE(gathered == (rank == kRoot ? forRoot : blank));
      EXPECT_TRUE(scattered == forMe[kRoot]);
      EXPECT_TRUE(largest == forMe.back());
    }
  });
}

TEST_P(WorldTest, ManyThreadsSendMessagesOfAnySizeThroughOneEngine) {
  runWorld(ofSize(2), [](World& world) {
    const auto epoch = world.epoch();
    const int rank = epoch->rank();
    const auto talk = [&](int tag) {
      for (const size_t count : {1, 0, 300, 40000, 300000, 5}) {
        std::vector<int> mine = blockOf(rank, tag, count);
        std::vector<int> theirs(count);
        const auto send = post(*epoch, true, 1 - rank, tag, bytesIn(mine));
        const auto receive =
            post(*epoch, false, tag == 0 ? kAnySource : 1 - rank, tag, bytesIn(theirs));
        // By polling, by leaving it to the progress thread, and by waiting.
        if (tag == 0) eventually([&] { return epoch->host().poll(*receive); });
        if (tag == 1) eventually([&] { return receive->done(); });
        EXPECT_EQ(outcomeOf(*epoch, receive), std::nullopt);
        EXPECT_EQ(outcomeOf(*epoch, send), std::nullopt);
        EXPECT_TRUE(theirs == blockOf(1 - rank, tag, count));
      }
    };
    std::vector<std::jthread> threads;
    for (int tag = 0; tag < 4; ++tag) threads.emplace_back(talk, tag);
    int unwanted = 0;
    EXPECT_TRUE(epoch->host().cancel(*post(*epoch, false, 1 - rank, 9, bytesOf(unwanted))));
    EXPECT_EQ(run(*epoch, {Kind::kBarrier}), std::nullopt);
    epoch->host().stats();
  });
}

TEST_P(WorldTest, MembersThatDialEachOtherAtOnceGetOneLink) {
  for (int trial = 0; trial < 50; ++trial) {
    std::latch ready(2);
    runWorld(ofSize(2), [&](World& world) {
      const auto epoch = world.epoch();
      int mine = epoch->rank();
      int theirs = -1;
      ready.arrive_and_wait();
      const auto send = post(*epoch, true, 1 - mine, 0, bytesOf(mine));
      EXPECT_EQ(outcomeOf(*epoch, post(*epoch, false, 1 - mine, 0, bytesOf(theirs))), std::nullopt);
      EXPECT_EQ(outcomeOf(*epoch, send), std::nullopt);
      EXPECT_EQ(theirs, 1 - mine);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(SharedMemory, WorldTest, ::testing::Bool());

}  // namespace
}  // namespace multiworld::testing
