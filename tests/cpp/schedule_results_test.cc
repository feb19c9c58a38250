// Runs the schedules of all ranks on real data, in random orders that Step allows.

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "collectives/pipeline.h"
#include "schedule_support.h"

namespace multiworld::testing {
namespace {

using collectives::Call;
using collectives::Kind;
using collectives::Receive;
using collectives::Schedule;
using collectives::Step;
using Buffer = std::vector<std::byte>;

// Moves whole messages. Without buffering, a send finishes only once its message is received.
class StepSimulator {
 public:
  StepSimulator(std::vector<Schedule> schedules, std::mt19937& random)
      : size_(schedules.size()), random_(random), buffers_(random() % 2 == 0) {
    for (Schedule& schedule : schedules) ranks_.push_back({std::move(schedule)});
    links_.resize(size_ * size_);
  }

  // Returns whether all ranks finish and leave no message behind. A rank is often left out of a
  // round, and a transfer out of a turn, so that some run far ahead of others.
  bool run() {
    for (bool eager = false;;) {
      bool moved = false;
      for (size_t rank = 0; rank < size_; ++rank) {
        if (eager || random_() % 2 == 0) moved |= advance(rank, eager);
      }
      if (eager && !moved) break;
      eager = !moved;
    }
    return std::ranges::all_of(ranks_, &Rank::finished) &&
           std::ranges::all_of(links_, [](const Link& link) { return link.messages.empty(); });
  }

 private:
  struct Open {
    Step step;
    std::vector<size_t> sent;  // Each send's number on its link, or 0 before it starts.
    std::vector<char> received;
    bool copied = false;
  };

  struct Rank {
    Schedule schedule;
    std::deque<Open> open{};
    bool finished = false;
  };

  struct Link {
    std::deque<Buffer> messages;
    size_t taken = 0;
  };

  Link& link(size_t from, size_t to) { return links_[from * size_ + to]; }

  bool isSent(size_t rank, const Open& open, size_t index) {
    const size_t number = open.sent[index];
    return number > 0 && (buffers_ || link(rank, open.step.sends[index].peer).taken >= number);
  }

  bool advance(size_t rank, bool eager) {
    Rank& self = ranks_[rank];
    bool moved = false;
    while (!self.finished &&
           (self.open.empty() || self.open.size() <= self.open.back().step.overlap)) {
      moved = true;
      const Step* const step = self.schedule.next();
      self.finished = step == nullptr;
      if (step == nullptr) {
        EXPECT_TRUE(self.open.empty());
        break;
      }
      self.open.push_back({*step, std::vector<size_t>(step->sends.size()),
                           std::vector<char>(step->receives.size())});
    }
    uint64_t sending = 0;  // The peers with an earlier unfinished transfer, one bit each.
    uint64_t receiving = 0;
    size_t ended = 0;
    bool allDone = true;
    for (Open& open : self.open) {
      moved |= send(rank, open, sending, eager);
      moved |= receive(rank, open, receiving, eager);
      if (!open.copied && (eager || random_() % 2 == 0)) {
        if (open.step.copyFrom.data() != open.step.copyTo) {
          std::ranges::copy(open.step.copyFrom, open.step.copyTo);
        }
        moved = open.copied = true;
      }
      allDone = allDone && open.copied && sending == 0 && receiving == 0;
      ended += allDone ? 1 : 0;
    }
    self.open.erase(self.open.begin(), self.open.begin() + static_cast<ptrdiff_t>(ended));
    return moved || ended > 0;
  }

  bool send(size_t rank, Open& open, uint64_t& busy, bool eager) {
    bool moved = false;
    for (size_t i = 0; i < open.sent.size(); ++i) {
      const auto& [peer, data, zeroCopy] = open.step.sends[i];
      if (open.sent[i] == 0 && (busy >> peer & 1) == 0 && (eager || random_() % 4 != 0)) {
        Link& out = link(rank, peer);
        out.messages.emplace_back(data.begin(), data.end());
        open.sent[i] = out.taken + out.messages.size();
        moved = true;
      }
      if (!isSent(rank, open, i)) busy |= uint64_t{1} << peer;
    }
    return moved;
  }

  bool receive(size_t rank, Open& open, uint64_t& busy, bool eager) {
    bool moved = false;
    for (size_t i = 0; i < open.received.size(); ++i) {
      if (open.received[i] != 0) continue;
      const Receive& each = open.step.receives[i];
      Link& in = link(each.peer, rank);
      const bool waits = (each.reduce.chained && open.received[i - 1] == 0) ||
                         (open.sent.size() == 1 && open.sent[0] == 0 &&
                          open.step.sends[0].data.data() == each.into);
      if (waits || (busy >> each.peer & 1) != 0 || in.messages.empty() ||
          (!eager && random_() % 4 == 0)) {
        busy |= uint64_t{1} << each.peer;
        continue;
      }
      apply(each, in.messages.front());
      in.messages.pop_front();
      ++in.taken;
      open.received[i] = 1;
      moved = true;
    }
    return moved;
  }

  static void apply(const Receive& receive, const Buffer& message) {
    ASSERT_EQ(message.size(), receive.bytes);
    const collectives::ReduceSpec& spec = receive.reduce;
    if (spec.combine == nullptr) {
      std::ranges::copy(message, receive.into);
      return;
    }
    spec.combine(receive.into, spec.incomingFirst ? message.data() : spec.operand,
                 spec.incomingFirst ? spec.operand : message.data(),
                 message.size() / spec.incomingSize, spec.divisor);
  }

  const size_t size_;
  std::mt19937& random_;
  const bool buffers_;
  std::vector<Rank> ranks_;
  std::vector<Link> links_;
};

Buffer encodeAs(DType dtype, const std::vector<float>& values) {
  Buffer bytes(values.size() * sizeOf(dtype));
  const ConstBytes wide = std::as_bytes(std::span(values));
  if (dtype == DType::kFloat32) {
    std::ranges::copy(wide, bytes.begin());
  } else {
    collectives::kernelsFor(dtype, Reduction::kSum)
        .narrow(bytes.data(), wide.data(), values.size());
  }
  return bytes;
}

// One random call on all ranks, and the memory that each must be left with.
class Trial {
 public:
  Trial(const Layout& layout, Kind kind, size_t mostPerRank, std::mt19937& random)
      : topology_(layout), size_(layout.size()), random_(random) {
    constexpr std::array kDtypes{DType::kFloat32, DType::kBFloat16, DType::kFloat16};
    constexpr std::array kReductions{Reduction::kSum, Reduction::kAvg, Reduction::kMax};
    shape_ = {kind, kDtypes.at(random() % 3), kReductions.at(random() % 3),
              static_cast<int>(random() % size_)};
    const bool uneven = random() % 2 == 0;
    size_t total = 0;
    for (size_t rank = 0, count = 0; rank < size_; ++rank) {
      if (rank == 0 || uneven) count = mostPerRank - random() % (mostPerRank / 2 + 1);
      if (uneven && rank > 0 && random() % 4 == 0) count = 0;
      blocks_.push_back(count * sizeOf(shape_.dtype));
      total += count;
    }
    fill(total);
  }

  // With `limits`, runs the pipeline alone, whatever the size.
  void check(const collectives::PipelineLimits* limits) {
    std::vector<Call> calls;
    std::vector<Buffer> separate(size_);
    std::vector<Schedule> schedules;
    calls.reserve(size_);
    for (int rank = 0; std::cmp_less(rank, size_); ++rank) {
      Call& call = calls.emplace_back(callOn(memory_[rank], shape_, rank, blocks_));
      if (hasLists() && random_() % 2 == 0) {
        separate[rank].assign(call.own.begin(), call.own.end());
        if (call.kind == Kind::kAllGather) std::ranges::fill(call.own, std::byte{0xff});
        call.own = separate[rank];
      }
      collectives::Team team = teamIn(topology_, rank, size_);
      if (!team.oneHost) team.topology = &topology_;  // Even if it is flat, for more layouts.
      const auto reducer = collectives::Reducer::of(shape_.dtype, shape_.reduction, team.size);
      schedules.push_back(limits == nullptr ? scheduleFor(call, team)
                                            : pipeline(call, team, reducer, *limits));
    }
    SCOPED_TRACE(collectives::Signature::of(calls[0]).describe());
    ASSERT_TRUE(StepSimulator(std::move(schedules), random_).run());
    for (size_t rank = 0; rank < size_; ++rank) {
      Buffer expected = expectedOn(rank);
      if (!separate[rank].empty()) {
        const Bytes block = blockOf(expected, rank);
        ASSERT_TRUE(std::ranges::equal(separate[rank], block)) << "rank " << rank;
        std::ranges::copy(blockOf(inputs_[rank], rank), block.begin());
      }
      ASSERT_TRUE(memory_[rank] == expected) << "rank " << rank;
    }
  }

 private:
  bool hasLists() const {
    return shape_.kind == Kind::kAllGather || shape_.kind == Kind::kReduceScatter;
  }

  Bytes blockOf(Buffer& buffer, size_t rank) const {
    size_t offset = 0;
    for (size_t earlier = 0; earlier < rank; ++earlier) offset += blocks_[earlier];
    return collectives::slice(buffer, offset, blocks_[rank]);
  }

  // The inputs fit 16 bits and their sums fit float32, but the sums do not fit 16 bits. So any
  // order gives the same result, unless a partial result is rounded.
  void fill(size_t count) {
    std::vector<float> result(count);
    for (size_t rank = 0; rank < size_; ++rank) {
      std::vector<float> values(count);
      for (size_t i = 0; i < count; ++i) {
        const auto bits = random_();
        values[i] = static_cast<float>((bits & 255) << (bits >> 8 & 3));
        result[i] = shape_.reduction == Reduction::kMax ? std::max(result[i], values[i])
                                                        : result[i] + values[i];
      }
      inputs_.push_back(encodeAs(shape_.dtype, values));
    }
    if (shape_.reduction == Reduction::kAvg) {
      for (float& sum : result) sum /= static_cast<float>(size_);
    }
    reduced_ = encodeAs(shape_.dtype, result);
    memory_ = inputs_;
  }

  Buffer expectedOn(size_t rank) {
    Buffer expected = inputs_[rank];
    switch (shape_.kind) {
      case Kind::kAllReduce: return reduced_;
      case Kind::kBroadcast: return inputs_[shape_.root];
      case Kind::kReduce: return std::cmp_equal(rank, shape_.root) ? reduced_ : expected;
      case Kind::kReduceScatter:
        std::ranges::copy(blockOf(reduced_, rank), blockOf(expected, rank).begin());
        return expected;
      default:
        for (size_t owner = 0; owner < size_; ++owner) {
          std::ranges::copy(blockOf(inputs_[owner], owner), blockOf(expected, owner).begin());
        }
        return expected;
    }
  }

  const collectives::Topology topology_;
  const size_t size_;
  std::mt19937& random_;
  Call shape_;
  std::vector<size_t> blocks_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> memory_;
  Buffer reduced_;
};

void checkEveryKind(const Layout& layout, size_t mostPerRank, std::mt19937& random,
                    const collectives::PipelineLimits* limits = nullptr) {
  if (limits != nullptr && collectives::Topology(layout).hosts() == 1) return;
  SCOPED_TRACE(describeLayout(layout));
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllGather, Kind::kReduceScatter,
                          Kind::kBroadcast, Kind::kReduce}) {
    Trial(layout, kind, mostPerRank, random).check(limits);
  }
}

// Up to 20 ranks in any order, on hosts that often all have several.
Layout randomLayout(std::mt19937& random) {
  std::vector<int> sizes(2 + random() % 4);
  const auto fewest = 1 + random() % 3;
  for (int& size : sizes) size = static_cast<int>(fewest + random() % 2);
  Layout layout = packedLayout(sizes);
  std::ranges::shuffle(layout, random);
  return layout;
}

TEST(Topology, GroupsRanksByHostInTheOrderOfTheirLowestRanks) {
  const collectives::Topology topology(Layout{70, 5, 70, 9, 5, 70});
  EXPECT_EQ(topology.hosts(), 3);
  EXPECT_TRUE(std::ranges::equal(topology.ranksOn(0), std::array{0, 2, 5}));
  EXPECT_TRUE(std::ranges::equal(topology.ranksOn(1), std::array{1, 4}));
  EXPECT_EQ(topology.hostOf(3), 2);
  EXPECT_EQ(topology.hostAfter(0, -4), 2);
  EXPECT_EQ(topology.fewestRanks(), 1);
  EXPECT_FALSE(topology.isFlat());
  EXPECT_TRUE(collectives::Topology(Layout(9, 3)).isFlat());
  EXPECT_TRUE(collectives::Topology(Layout{1, 2, 3, 4}).isFlat());
  EXPECT_FALSE(collectives::Topology(Layout{1, 2, 3, 4, 5}).isFlat());
}

TEST(ScheduleResults, SmallCallsInEveryLayout) {
  std::mt19937 random(1);
  for (int size = 2; size <= 6; ++size) {
    for (const Layout& layout : everyLayout(size)) checkEveryKind(layout, random() % 20, random);
  }
}

// The sizes lie on both sides of the limits of the one-shot all_reduce.
TEST(ScheduleResults, SmallCallsOnOneHost) {
  std::mt19937 random(4);
  for (size_t size = 2; size <= 9; ++size) {
    for (const size_t mostPerRank : {0, 1, 5, 15, 60, 400}) {
      checkEveryKind(Layout(size, 0), mostPerRank, random);
    }
  }
}

// Tiny pieces give little data many lanes, windows and fragments.
TEST(ScheduleResults, ThePipelineInEveryLayoutAndInRandomLargerOnes) {
  std::mt19937 random(2);
  std::vector<Layout> layouts = everyLayout(5);
  for (int more = 0; more < 25; ++more) layouts.push_back(randomLayout(random));
  for (const Layout& layout : layouts) {
    const collectives::PipelineLimits limits{1 + random() % 4, 64, 128, 192};
    checkEveryKind(layout, 1 + random() % (layout.size() > 5 ? 150 : 400), random, &limits);
  }
}

// Nearly half of the trials are 16-bit sums, all of whose data starts at the single rank.
TEST(ScheduleResults, AllReduceWithASingleRankOnOneOfTwoHosts) {
  std::mt19937 random(5);
  for (const Layout& layout : {Layout{0, 1, 1}, Layout{0, 0, 1, 0}}) {
    for (size_t trial = 0; trial < 20; ++trial) {
      const collectives::PipelineLimits limits{1 + trial % 4, 64, 128, 192};
      Trial(layout, Kind::kAllReduce, 1 + random() % 600, random).check(&limits);
    }
  }
}

TEST(ScheduleResults, LargeCalls) {
  std::mt19937 random(3);
  for (const Layout& layout : {Layout{0, 1, 0, 0}, Layout{0, 1, 1, 0, 1}, Layout{0, 1, 2, 3, 4}}) {
    checkEveryKind(layout, 20'000, random);
  }
}

}  // namespace
}  // namespace multiworld::testing
