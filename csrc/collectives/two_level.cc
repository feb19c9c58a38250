// A small call is one leaderAllReduce(), whatever its kind, and so takes log2(hosts) steps on the
// network. A large call runs an empty one to compare the ranks' calls, and then the pipeline.
//
// A host is one running kernel, known by its boot id, so the containers of a machine are one host.
// Its lowest rank is its leader. For h hosts and n bytes, a large call costs the following, which
// tests/cpp/schedule_costs_test.cc counts:
//
//   - Bytes that leave a host: 2n(h - 1)/h for all_reduce, n for broadcast and reduce, and all
//     blocks but one host's for all_gather and reduce_scatter. No schedule puts less on the busiest
//     link. Partial sums of 16-bit floats cross as float32, so that a result is rounded only once.
//   - Links of a rank: at most its host's ranks + ceil(log2 h) + 1.
//   - Delays of the network: log2 h, and h - 1 more, or twice that for all_reduce.

#include "collectives/two_level.h"

#include <algorithm>
#include <bit>

#include "collectives/pipeline.h"
#include "collectives/topology.h"

namespace multiworld::collectives {
namespace {

// The ring takes steps in proportion to the hosts, and doubling sends bytes in proportion to their
// logarithm. So the size at which the ring becomes faster grows with the ratio of the two.
size_t smallLimit(const Topology& topology) {
  const auto hosts = static_cast<size_t>(topology.hosts());
  const size_t rounds = std::bit_width(hosts - 1);
  return std::clamp(kSmallCollectiveBytes * hosts / (2 * rounds), kSmallCollectiveBytes,
                    kScratchBytes / 4);
}

// The buffers that make up all the data of a call, in order.
Blocks wholeOf(const Call& call) {
  if (call.kind == Kind::kAllGather) return call.received;
  if (call.kind == Kind::kReduceScatter) return call.sent;
  return {&call.own, 1};
}

size_t totalBytes(Blocks blocks) {
  size_t total = 0;
  for (const Bytes block : blocks) total += block.size();
  return total;
}

// Reduces a packed copy of the call's data. For broadcast and all_gather, a rank leaves zeros where
// it has no data, and `reducer` is a bitwise OR.
Schedule packedAllReduce(const Call& call, Team team, Reducer reducer) {
  const Blocks whole = wholeOf(call);
  std::vector<std::byte> packed(totalBytes(whole));
  const size_t ownOffset = whole.size() == 1 ? 0 : totalBytes(whole.first(team.rank));
  const Bytes own = slice(packed, ownOffset, call.own.size());
  const bool isRoot = team.rank == call.root;

  if (call.kind == Kind::kReduceScatter) {
    std::byte* end = packed.data();
    for (const Bytes block : whole) end = std::ranges::copy(block, end).out;
  } else if (call.kind != Kind::kBroadcast || isRoot) {
    std::ranges::copy(call.own, own.begin());
  }

  Schedule reducing = leaderAllReduce(team, packed, reducer);
  while (const Step* step = reducing.next()) co_yield *step;

  if (call.kind == Kind::kAllGather) {
    size_t offset = 0;
    for (const Bytes block : whole) {
      std::ranges::copy(slice(packed, offset, block.size()), block.begin());
      offset += block.size();
    }
  } else if (call.kind == Kind::kReduce ? isRoot : !isRoot) {
    std::ranges::copy(own, call.own.begin());
  }
}

Schedule afterBarrier(Team team, Schedule schedule) {
  Schedule opening = leaderAllReduce(team, {}, {});
  while (const Step* step = opening.next()) co_yield *step;
  while (const Step* step = schedule.next()) co_yield *step;
}

// Runs recursiveDoubling() among the leaders, with a host's number as its rank there.
Schedule leaderDoubling(Team team, Bytes data, Reducer reducer) {
  const Topology& topology = *team.topology;
  Schedule doubling =
      recursiveDoubling({topology.hostOf(team.rank), topology.hosts()}, data, reducer);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  while (const Step* step = doubling.next()) {
    sends.assign(step->sends.begin(), step->sends.end());
    receives.assign(step->receives.begin(), step->receives.end());
    for (Send& send : sends) send.peer = topology.ranksOn(send.peer).front();
    for (Receive& receive : receives) receive.peer = topology.ranksOn(receive.peer).front();
    co_yield {sends, receives};
  }
}

}  // namespace

bool hasTwoLevelSchedule(Kind kind) {
  return kind != Kind::kGather && kind != Kind::kScatter && kind != Kind::kAllToAll;
}

Schedule twoLevelSchedule(const Call& call, Team team) {
  if (call.kind == Kind::kBarrier) return leaderAllReduce(team, {}, {});
  const Reducer reducer = call.kind == Kind::kBroadcast || call.kind == Kind::kAllGather
                              ? Reducer::of(DType::kUInt8, Reduction::kOr, team.size)
                              : Reducer::of(call.dtype, call.reduction, team.size);
  if (totalBytes(wholeOf(call)) > smallLimit(*team.topology)) {
    return afterBarrier(team, pipeline(call, team, reducer));
  }
  return call.kind == Kind::kAllReduce ? leaderAllReduce(team, call.own, reducer)
                                       : packedAllReduce(call, team, reducer);
}

Schedule leaderAllReduce(Team team, Bytes data, Reducer reducer) {
  const std::span<const int> local = team.topology->ranksOn(team.topology->hostOf(team.rank));
  if (team.rank != local.front()) {
    const Send send{local.front(), data};
    const Receive receive{local.front(), data.data(), data.size()};
    co_yield {.sends = {&send, 1}};
    co_yield {.receives = {&receive, 1}};
    co_return;
  }

  const Kernels& kernels = reducer.kernels;
  Bytes partial = data;
  std::vector<std::byte> wide;
  if (reducer.widens()) {
    wide.resize(data.size() / kernels.size * kernels.partialSize);
    kernels.widen(wide.data(), data.data(), data.size() / kernels.size);
    partial = wide;
  }
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (const int peer : local.subspan(1)) {
    sends.push_back({peer, data});
    receives.push_back({peer,
                        partial.data(),
                        data.size(),
                        {.combine = kernels.combine[1][1],
                         .operand = partial.data(),
                         .incomingSize = kernels.size,
                         .operandSize = kernels.partialSize,
                         .resultSize = kernels.partialSize,
                         .chained = !receives.empty()}});
  }

  if (!receives.empty()) co_yield {.receives = receives};
  Schedule doubling = leaderDoubling(
      team, partial,
      reducer.widens() ? Reducer::of(DType::kFloat32, reducer.reduction, team.size) : reducer);
  while (const Step* step = doubling.next()) co_yield *step;
  if (reducer.widens()) kernels.narrow(data.data(), wide.data(), data.size() / kernels.size);
  if (!sends.empty()) co_yield {.sends = sends};
}

}  // namespace multiworld::collectives
