#include "collectives/partition.h"

#include <algorithm>

#include "collectives/topology.h"

namespace multiworld::collectives {
namespace {

size_t divideUp(size_t dividend, size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

// If one of two hosts has a single rank, an all_reduce need not send partial results at all: that
// rank sends its whole input, and gets the result back. This pays if partial results are wider.
bool startsAtSingleRank(const Call& call, const Topology& topology, size_t growth) {
  return call.kind == Kind::kAllReduce && growth > 1 && topology.hosts() == 2 &&
         topology.fewestRanks() == 1;
}

size_t largestPieceOf(const Call& call, Team team, size_t growth, PipelineLimits limits) {
  if (growth == 1 && (call.kind == Kind::kAllReduce || call.kind == Kind::kAllGather)) {
    return limits.largestPieceInPlace;
  }
  // No piece then needs scratch memory at its origin, which leaves twice as much for the others.
  return limits.largestPiece * (startsAtSingleRank(call, *team.topology, growth) ? 2 : 1);
}

}  // namespace

Partition::Partition(const Call& call, Team team, size_t growth, PipelineLimits limits)
    : streams_(team.topology->hosts()) {
  addBlocks(call, team, growth);
  const size_t longest = std::ranges::max_element(streams_, {}, &Stream::bytes)->bytes;
  lanes_ =
      std::clamp<size_t>(longest * growth / limits.smallestPiece, 1, team.topology->fewestRanks());
  const size_t laneBytes = shareOf(longest, lanes_);

  // With a single stream, each host between the first and the last adds the time of one piece.
  constexpr size_t kPiecesPerRelay = 32;
  const size_t relays = onlyOrigin_ < 0 ? 0 : streams_.size() - 2;
  const size_t wanted = shareOf(laneBytes * growth, limits.window + kPiecesPerRelay * relays);
  const size_t piece =
      std::clamp(wanted, limits.smallestPiece, largestPieceOf(call, team, growth, limits));
  const size_t needed = std::max<size_t>(1, divideUp(laneBytes * growth, piece));
  const size_t windows = divideUp(needed, limits.window);
  window_ = divideUp(needed, windows);
  pieces_ = windows * window_;
  pieceBytes_ = shareOf(laneBytes, pieces_);
}

// A stream starts at its owners' host if they have the input. If they want the result, it starts at
// the next host, and so ends at theirs.
void Partition::addBlocks(const Call& call, Team team, size_t growth) {
  const Topology& topology = *team.topology;
  const auto add = [&](int origin, Fragment block) {
    streams_[origin].blocks.push_back(block);
    streams_[origin].bytes += block.bytes;
  };
  const auto ownIf = [&](int rank) { return rank == team.rank ? call.own.data() : nullptr; };
  const auto hostAfter = [&](int rank) { return topology.hostAfter(topology.hostOf(rank), 1); };

  if (call.kind == Kind::kBroadcast) {
    onlyOrigin_ = topology.hostOf(call.root);
    add(onlyOrigin_, {call.root, ownIf(call.root), call.own.data(), call.own.size()});
  } else if (call.kind == Kind::kReduce) {
    onlyOrigin_ = hostAfter(call.root);
    add(onlyOrigin_, {call.root, call.own.data(), ownIf(call.root), call.own.size()});
  } else if (call.kind == Kind::kAllGather) {
    for (int rank = 0; rank < team.size; ++rank) {
      const Bytes block = call.received[rank];
      add(topology.hostOf(rank), {rank, ownIf(rank), block.data(), block.size()});
    }
  } else if (call.kind == Kind::kReduceScatter) {
    for (int rank = 0; rank < team.size; ++rank) {
      add(hostAfter(rank), {rank, call.sent[rank].data(), ownIf(rank), call.sent[rank].size()});
    }
  } else if (startsAtSingleRank(call, topology, growth)) {
    add(topology.ranksOn(0).size() == 1 ? 0 : 1,
        {Fragment::kNoOwner, call.own.data(), call.own.data(), call.own.size()});
  } else {
    int origin = 0;
    for (const Bytes block : split(call.own, topology.hosts())) {
      add(origin++, {Fragment::kNoOwner, block.data(), block.data(), block.size()});
    }
  }
}

std::vector<Fragment> Partition::fragments(int origin, size_t piece) const {
  const Stream& stream = streams_[origin];
  const size_t laneBytes = shareOf(stream.bytes, lanes_);
  const size_t pieceBytes = shareOf(laneBytes, pieces_);
  std::vector<Fragment> found;
  size_t start = 0;
  for (const Fragment& block : stream.blocks) {
    if (block.bytes == 0) continue;
    const size_t end = start + block.bytes;
    for (size_t lane = start / laneBytes; lane * laneBytes < end; ++lane) {
      const size_t pieceStart = lane * laneBytes + piece * pieceBytes;
      const size_t from = std::max(start, pieceStart);
      const size_t to = std::min({end, pieceStart + pieceBytes, (lane + 1) * laneBytes});
      if (from >= to) continue;
      const auto shifted = [&](auto* data) {
        return data == nullptr ? data : data + (from - start);
      };
      found.push_back({block.owner, shifted(block.input), shifted(block.output), to - from, lane,
                       from - pieceStart});
    }
    start = end;
  }
  return found;
}

}  // namespace multiworld::collectives
