// Ranks that make different calls: some rank reads a message of another call, and none finishes.

#include <gtest/gtest.h>

#include <random>

#include "schedule_support.h"

namespace multiworld::testing {
namespace {

constexpr size_t kMostRanks = 16;

// The peers of a step, one bit each.
struct StepPeers {
  uint32_t sends = 0;
  uint32_t receives = 0;
};
using PeerTrace = std::vector<StepPeers>;

// The traces of every kind of call, small and large, with two roots and two dtypes: by call and
// rank. A trace ends where steps begin to overlap. That makes it easier for a rank to finish, and
// no easier to find a mismatch.
std::vector<std::vector<PeerTrace>> tracesIn(const Layout& layout) {
  using enum collectives::Kind;
  constexpr size_t kSmall = 8;
  constexpr size_t kMedium = kKiB;  // Too large for the one-shot all_reduce.
  constexpr size_t kLarge = 64 * kKiB;
  static std::vector<std::byte> memory(kMostRanks * kLarge);
  const int last = static_cast<int>(layout.size()) - 1;
  const auto shape = [](auto kind, int root, DType dtype = DType::kFloat32) {
    return collectives::Call{kind, dtype, Reduction::kSum, root};
  };
  const std::vector<std::pair<collectives::Call, size_t>> calls{
      {shape(kBarrier, 0), 0},
      {shape(kAllReduce, 0), kSmall},
      {shape(kAllReduce, 0, DType::kBFloat16), kMedium},
      {shape(kAllReduce, 0), kLarge},
      {shape(kAllGather, 0), kSmall},
      {shape(kAllGather, 0), kLarge},
      {shape(kReduceScatter, 0), kSmall},
      {shape(kReduceScatter, 0), kLarge},
      {shape(kBroadcast, 0), kSmall},
      {shape(kBroadcast, last), kSmall},
      {shape(kBroadcast, 1), kLarge},
      {shape(kReduce, last), kSmall},
      {shape(kReduce, 0), kLarge},
      {shape(kGather, 1), kSmall},
      {shape(kScatter, last), kSmall},
      {shape(kAllToAll, 0), kSmall}};

  const collectives::Topology topology(layout);
  std::vector<std::vector<PeerTrace>> traces;
  for (const auto& [each, block] : calls) {
    traces.emplace_back();
    for (int rank = 0; rank <= last; ++rank) {
      const collectives::Call call = callOn(Bytes(memory).first(block * layout.size()), each, rank,
                                            std::vector(layout.size(), block));
      collectives::Schedule schedule = scheduleFor(call, teamIn(topology, rank, layout.size()));
      PeerTrace& trace = traces.back().emplace_back();
      for (const auto* step = schedule.next(); step != nullptr && step->overlap == 0;
           step = schedule.next()) {
        StepPeers& peers = trace.emplace_back();
        for (const auto& send : step->sends) peers.sends |= 1U << send.peer;
        for (const auto& receive : step->receives) peers.receives |= 1U << receive.peer;
      }
    }
  }
  return traces;
}

// Runs each rank's trace as far as it can go. The order of events does not change how far that is.
// A rank that reads a message of another call stops there.
class MismatchRun {
 public:
  // Links either hold any number of messages, or only the header of the one being sent.
  MismatchRun(const std::vector<std::vector<PeerTrace>>& traces, const std::vector<size_t>& calls,
              bool buffers)
      : calls_(calls.data()), size_(calls.size()), buffers_(buffers) {
    for (size_t rank = 0; rank < size_; ++rank) {
      const PeerTrace& trace = traces[calls[rank]][rank];
      ranks_[rank] = {trace.data(), trace.data() + trace.size()};
    }
    for (bool moved = true; moved && (buffers_ || !detected);) {
      moved = false;
      for (size_t rank = 0; rank < size_; ++rank) moved |= advance(rank);
    }
  }

  bool detected = false;
  bool anyFinished = false;

 private:
  struct Rank {
    const StepPeers* next = nullptr;
    const StepPeers* end = nullptr;
    StepPeers left{};
  };

  bool advance(size_t rank) {
    Rank& self = ranks_[rank];
    bool moved = false;
    if (self.left.sends == 0 && self.left.receives == 0) {
      anyFinished |= self.next == self.end;
      if (self.next == self.end) return false;
      self.left = *self.next++;
      for (uint32_t rest = self.left.sends; rest != 0; rest &= rest - 1) {
        ++waiting_[rank][__builtin_ctz(rest)];
      }
      if (buffers_) self.left.sends = 0;
      moved = true;
    }
    for (uint32_t rest = self.left.receives; rest != 0; rest &= rest - 1) {
      const int peer = __builtin_ctz(rest);
      if (waiting_[peer][rank] == 0) continue;
      detected |= calls_[peer] != calls_[rank];
      if (calls_[peer] != calls_[rank]) continue;
      --waiting_[peer][rank];
      self.left.receives &= ~(1U << peer);
      ranks_[peer].left.sends &= ~(1U << rank);
      moved = true;
    }
    return moved;
  }

  const size_t* calls_;
  const size_t size_;
  const bool buffers_;
  // Plain arrays, since this runs a million times and also in builds without inlining.
  Rank ranks_[kMostRanks];
  uint8_t waiting_[kMostRanks][kMostRanks] = {};  // Messages, by sender and receiver.
};

bool isSafe(const std::vector<std::vector<PeerTrace>>& traces, const std::vector<size_t>& calls) {
  const MismatchRun buffered(traces, calls, true);
  return buffered.detected && !buffered.anyFinished && MismatchRun(traces, calls, false).detected;
}

// Checks every pair of calls, with every division of the ranks between them.
void checkEveryPair(const Layout& layout) {
  const auto traces = tracesIn(layout);
  std::vector<size_t> calls(layout.size());
  for (size_t first = 0; first < traces.size(); ++first) {
    for (size_t second = 0; second < first; ++second) {
      for (uint32_t side = 1; side + 1 < 1U << calls.size(); ++side) {
        for (size_t rank = 0; rank < calls.size(); ++rank) {
          calls[rank] = (side >> rank & 1) == 0 ? first : second;
        }
        ASSERT_TRUE(isSafe(traces, calls))
            << describeLayout(layout) << ", calls " << ::testing::PrintToString(calls);
      }
    }
  }
}

TEST(ScheduleMismatches, EveryPairOfCallsInEveryLayoutOfUpToFiveRanks) {
  ASSERT_EQ(everyLayout(5).size(), 52);  // The fifth Bell number.
  for (int size = 2; size <= 5; ++size) {
    for (const Layout& layout : everyLayout(size)) checkEveryPair(layout);
  }
}

TEST(ScheduleMismatches, RandomMixesOfCallsInLargerLayouts) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    Layout layout(6 + random() % (kMostRanks - 5));
    const size_t hosts = 1 + random() % (2 * layout.size());
    for (uint64_t& host : layout) host = random() % hosts;
    const auto traces = tracesIn(layout);
    for (int mix = 0; mix < 300; ++mix) {
      std::vector<size_t> calls(layout.size(), random() % traces.size());
      for (auto odd = 1 + random() % 5; odd > 0; --odd) {
        calls[random() % calls.size()] = random() % traces.size();
      }
      if (std::ranges::min(calls) == std::ranges::max(calls)) continue;
      ASSERT_TRUE(isSafe(traces, calls))
          << describeLayout(layout) << ", calls " << ::testing::PrintToString(calls);
    }
  }
}

// Two barriers that ignore each other's topology wait for messages that never come.
TEST(ScheduleMismatches, AHangIsNoticed) {
  const std::vector traces{tracesIn({0, 1, 1, 0})[0], tracesIn({0, 0, 1, 1})[0]};
  EXPECT_FALSE(isSafe(traces, {0, 1, 0, 1}));
}

}  // namespace
}  // namespace multiworld::testing
