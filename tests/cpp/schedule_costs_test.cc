// Counts the links, bytes and scratch memory of schedules, up to 1,024 ranks. No data moves.

#include <gtest/gtest.h>

#include <bit>
#include <memory>
#include <random>
#include <set>
#include <tuple>

#include "collectives/pipeline.h"
#include "schedule_support.h"

namespace multiworld::testing {
namespace {

constexpr size_t kCountedBytes = 8 * kMiB;
constexpr size_t kHeaderBytes = 40;  // The executor puts these before every message.
constexpr std::array kCountedKinds{collectives::Kind::kAllReduce, collectives::Kind::kAllGather,
                                   collectives::Kind::kReduceScatter, collectives::Kind::kBroadcast,
                                   collectives::Kind::kReduce};

// Large schedules never touch their buffers, so this takes no memory.
Bytes untouchedMemory(size_t bytes) {
  static const auto memory = std::make_unique_for_overwrite<std::byte[]>(256 * kMiB);
  return {memory.get(), bytes};
}

class CostCounter {
 public:
  explicit CostCounter(const Layout& layout) : topology_(layout), size_(layout.size()) {}

  const collectives::Topology& topology() const { return topology_; }
  int root() const { return static_cast<int>(size_) / 2; }

  // Returns the bytes that the rank sends to other hosts, and adds its peers to `peers`.
  size_t count(collectives::Kind kind, DType dtype, size_t block, int rank,
               std::set<int>& peers) const {
    const collectives::Call call =
        callOn(untouchedMemory(block * size_), {kind, dtype, Reduction::kSum, root()}, rank,
               std::vector(size_, block));
    collectives::Schedule schedule = scheduleFor(call, teamIn(topology_, rank, size_));
    size_t bytes = 0;
    while (const collectives::Step* step = schedule.next()) {
      for (const auto& receive : step->receives) peers.insert(receive.peer);
      for (const auto& send : step->sends) {
        peers.insert(send.peer);
        if (topology_.hostOf(send.peer) != topology_.hostOf(rank)) {
          bytes += kHeaderBytes + send.data.size();
        }
      }
    }
    return bytes;
  }

  size_t block() const { return kCountedBytes / size_ / 4 * 4; }

  // The least that any schedule can send over the busiest host's link, in the busier direction. An
  // all_reduce takes 2 * (hosts - 1) transfers of each element, which at best spread evenly. In an
  // all_gather the smallest host receives all blocks but its own, and in a reduce_scatter it sends
  // them.
  double least(collectives::Kind kind) const {
    using enum collectives::Kind;
    const auto total = static_cast<double>(block() * size_);
    if (kind == kAllReduce) return 2 * total * (topology_.hosts() - 1) / topology_.hosts();
    if (kind == kBroadcast || kind == kReduce) return total;
    return total - static_cast<double>(block() * topology_.fewestRanks());
  }

 private:
  const collectives::Topology topology_;
  const size_t size_;
};

// In a large world, only the hosts whose roles differ: the first, the last, the root's and the
// next.
std::set<int> hostsToCount(const CostCounter& counter) {
  const collectives::Topology& topology = counter.topology();
  const int ofRoot = topology.hostOf(counter.root());
  std::set<int> hosts{0, topology.hosts() - 1, ofRoot, topology.hostAfter(ofRoot, 1)};
  for (int host = 0; topology.hosts() <= 8 && host < topology.hosts(); ++host) hosts.insert(host);
  return hosts;
}

void checkCosts(const Layout& layout) {
  const CostCounter counter(layout);
  const collectives::Topology& topology = counter.topology();
  const size_t logarithm = std::bit_width(static_cast<size_t>(topology.hosts()) - 1);
  for (const int host : hostsToCount(counter)) {
    SCOPED_TRACE(concat(layout.size(), " ranks, host ", host, " of ", topology.hosts()));
    const std::span<const int> local = topology.ranksOn(host);
    std::vector<std::set<int>> peers(local.size());
    for (const collectives::Kind kind : kCountedKinds) {
      size_t sent = 0;
      for (size_t i = 0; i < local.size(); ++i) {
        sent += counter.count(kind, DType::kFloat32, counter.block(), local[i], peers[i]);
        counter.count(kind, DType::kFloat32, 4, local[i], peers[i]);
        counter.count(collectives::Kind::kBarrier, DType::kFloat32, 0, local[i], peers[i]);
      }
      EXPECT_LE(static_cast<double>(sent), 1.02 * counter.least(kind)) << nameOf(kind);
    }
    for (const std::set<int>& each : peers) EXPECT_LE(each.size(), local.size() + logarithm + 1);
  }
}

TEST(ScheduleCosts, SmallWorlds) {
  for (const std::vector<int>& sizes : std::vector<std::vector<int>>{{4, 4},
                                                                     {2, 2, 2, 2},
                                                                     {3, 1},
                                                                     {1, 1},
                                                                     {1, 1, 1},
                                                                     {1, 1, 1, 1},
                                                                     {1, 1, 1, 1, 1},
                                                                     {6, 1, 2}}) {
    checkCosts(packedLayout(sizes));
  }
}

TEST(ScheduleCosts, UpTo1024Ranks) {
  checkCosts(packedLayout(std::vector(16, 4)));
  checkCosts(packedLayout(std::vector(128, 8)));
  checkCosts(packedLayout(std::vector(1024, 1)));
}

TEST(ScheduleCosts, UnevenHostsAndShuffledRanks) {
  std::mt19937 random(1);
  for (const int hosts : {7, 200}) {
    std::vector<int> sizes(hosts);
    for (int& size : sizes) size = static_cast<int>(1 + random() % 8);
    Layout layout = packedLayout(sizes);
    std::ranges::shuffle(layout, random);
    checkCosts(layout);
  }
}

// Partial sums of 16-bit floats cross the network as float32, and results as they are.
TEST(ScheduleCosts, NarrowSumsSendWidePartialResults) {
  using enum collectives::Kind;
  const CostCounter counter(packedLayout({2, 2, 2, 2}));
  for (const auto& [kind, factor] :
       {std::pair{kAllReduce, 1.5}, {kReduceScatter, 2}, {kReduce, 2}}) {
    std::set<int> peers;
    const size_t sent = counter.count(kind, DType::kBFloat16, counter.block(), 0, peers) +
                        counter.count(kind, DType::kBFloat16, counter.block(), 1, peers);
    EXPECT_NEAR(static_cast<double>(sent) / counter.least(kind), factor, 0.01) << nameOf(kind);
  }
}

TEST(ScheduleCosts, ANarrowAllReduceWithASingleRankOnOneOfTwoHostsSendsTheLeastBytes) {
  constexpr auto kKind = collectives::Kind::kAllReduce;
  for (const Layout& layout : {packedLayout({3, 1}), packedLayout({1, 8})}) {
    const CostCounter counter(layout);
    for (int host = 0; host < 2; ++host) {
      std::set<int> peers;
      size_t sent = 0;
      for (const int rank : counter.topology().ranksOn(host)) {
        sent += counter.count(kKind, DType::kBFloat16, counter.block(), rank, peers);
      }
      EXPECT_NEAR(static_cast<double>(sent) / counter.least(kKind), 1, 0.01);
    }
  }
}

// The bytes that rank 0 may send to the other host before it needs anything from there. Over a
// distant network, the ring moves this much per delay.
TEST(ScheduleCosts, ALaneKeepsAWindowOfPiecesOnTheNetwork) {
  for (const auto& [local, dtype, expected] : {std::tuple{2, DType::kFloat32, 4 * kMiB},
                                               {2, DType::kBFloat16, kMiB},
                                               {1, DType::kBFloat16, kMiB}}) {
    const collectives::Topology topology(packedLayout({local, 4 - local}));
    const int remote = local;  // The first rank of the other host.
    const collectives::Call call{collectives::Kind::kAllReduce, dtype, Reduction::kSum, -1,
                                 untouchedMemory(64 * kMiB)};
    collectives::Schedule schedule =
        pipeline(call, teamIn(topology, 0, 4), collectives::Reducer::of(dtype, Reduction::kSum, 4));
    size_t sent = 0;
    size_t waiting = 0;  // The open steps, from the first that receives from `remote`.
    for (size_t overlap = 0; waiting <= overlap;) {
      const collectives::Step& step = *schedule.next();
      for (const auto& send : step.sends) sent += send.peer == remote ? send.data.size() : 0;
      if (waiting > 0 || std::ranges::count(step.receives, remote, &collectives::Receive::peer) > 0)
        ++waiting;
      overlap = step.overlap;
    }
    EXPECT_EQ(sent, expected);
  }
}

TEST(ScheduleCosts, FourWindowsOfPiecesFitTheScratchMemory) {
  const collectives::Topology topology(packedLayout({3, 2}));
  for (size_t block = 4; block <= 50 * kMiB; block = block * 3 + 4) {
    for (const collectives::Kind kind :
         {collectives::Kind::kAllReduce, collectives::Kind::kReduceScatter,
          collectives::Kind::kReduce}) {
      const collectives::Call call =
          callOn(untouchedMemory(5 * block), {kind, DType::kBFloat16, Reduction::kSum, 0}, 0,
                 std::vector(5, block));
      // Without wider partial results, an all_reduce needs no scratch memory.
      for (size_t growth = kind == collectives::Kind::kAllReduce ? 2 : 1; growth <= 2; ++growth) {
        const collectives::Partition partition(call, teamIn(topology, 0, 5), growth, {});
        EXPECT_LE(4 * partition.window() * growth * partition.pieceBytes(),
                  collectives::kScratchBytes);
      }
    }
  }
}

}  // namespace
}  // namespace multiworld::testing
