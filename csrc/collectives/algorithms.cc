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
