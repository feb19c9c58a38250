// On one host, and on up to four hosts of one rank each, the schedules treat all ranks alike:
//
//   kind                  small, or two ranks    larger
//   all_reduce, barrier   recursive doubling     reduce_scatter, then all_gather
//   broadcast             a ternary tree         scatter, then all_gather
//   reduce                straight to the root   reduce_scatter, then gather
//
// The other kinds send each block straight to its owner. Any other layout uses two_level.h.
//
// A mismatch cannot hang. Every message starts with its call's signature, which the receiver checks
// before it reads the data. Every schedule opens either with a step between all pairs of ranks, or
// with the barrier's pattern, which connects all ranks and depends on the topology alone. Suppose
// that the calls differ:
//
//   - If all ranks open with the pattern, they run it in step until a message passes between two
//     that disagree. Its receiver is waiting for that very message.
//   - If all open with all pairs, each reads a message from every other.
//   - Otherwise the ranks in the pattern run until one has a transfer with a rank outside it. That
//     rank sends to and reads from everybody, so one of the two reads the other's signature.
//
// The rank that finds the mismatch revokes the epoch. No rank has finished, since each opening ends
// only after word from every rank. tests/cpp/schedule_mismatch_test.cc tries every such division.

#include "collectives/algorithms.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "collectives/two_level.h"

namespace multiworld::collectives {

Reducer Reducer::of(DType dtype, Reduction reduction, int ranks) {
  const Kernels kernels = kernelsFor(dtype, reduction);
  if (kernels.size == 0) {
    throw TypeError(concat("ReduceOp.", nameOf(reduction), " has no meaning for ", nameOf(dtype)));
  }
  return {kernels, reduction == Reduction::kAvg ? ranks : 1, reduction};
}

Schedule scheduleFor(const Call& call, Team team) {
  if (team.topology != nullptr && hasTwoLevelSchedule(call.kind)) {
    return twoLevelSchedule(call, team);
  }
  const auto reducer = [&] { return Reducer::of(call.dtype, call.reduction, team.size); };
  switch (call.kind) {
    case Kind::kAllReduce: return allReduce(team, call.own, reducer());
    case Kind::kAllGather: return allGather(team, call.own, call.received);
    case Kind::kReduceScatter: return reduceScatter(team, call.sent, call.own, reducer());
    case Kind::kAllToAll: return allToAll(team, call.sent, call.received);
    case Kind::kBroadcast: return withMismatchCheck(team, broadcast(team, call.own, call.root));
    case Kind::kReduce:
      return withMismatchCheck(team, reduce(team, call.own, reducer(), call.root));
    case Kind::kGather:
      return withMismatchCheck(team, gather(team, call.own, call.received, call.root));
    case Kind::kScatter:
      return withMismatchCheck(team, scatter(team, call.sent, call.own, call.root));
    default: return barrier(team);
  }
}

size_t shareOf(size_t bytes, size_t parts) {
  constexpr size_t kCacheLine = 64;
  return (bytes + parts * kCacheLine - 1) / (parts * kCacheLine) * kCacheLine;
}

std::vector<Bytes> split(Bytes data, int parts) {
  const size_t share = shareOf(data.size(), parts);
  std::vector<Bytes> blocks(parts);
  for (size_t part = 0; part < blocks.size(); ++part) {
    blocks[part] = slice(data, part * share, share);
  }
  return blocks;
}

Bytes slice(Bytes data, size_t offset, size_t limit) {
  const Bytes rest = data.subspan(std::min(offset, data.size()));
  return rest.first(std::min(limit, rest.size()));
}

std::vector<Receive> reduceFromAll(Team team, ConstBytes own, std::byte* partial, std::byte* output,
                                   const Reducer& reducer) {
  const Kernels& kernels = reducer.kernels;
  std::vector<Receive> receives;
  for (int distance = 1; distance < team.size; ++distance) {
    const bool fromPartial = distance > 1;
    const bool toPartial = distance < team.size - 1;
    receives.push_back({team.after(-distance),
                        toPartial ? partial : output,
                        own.size(),
                        {.combine = kernels.combine[toPartial ? 1 : 0][fromPartial ? 1 : 0],
                         .operand = fromPartial ? partial : own.data(),
                         .incomingSize = kernels.size,
                         .operandSize = fromPartial ? kernels.partialSize : kernels.size,
                         .resultSize = toPartial ? kernels.partialSize : kernels.size,
                         .chained = fromPartial,
                         .divisor = toPartial ? 1 : reducer.divisor}});
  }
  return receives;
}

}  // namespace multiworld::collectives
