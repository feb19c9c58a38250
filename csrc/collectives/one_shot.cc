// The one-shot all_reduce: every rank sends its whole input to every other, and then reduces all
// the inputs in the order of their ranks. It takes one step, so a rank waits for its peers once.
//
// The inputs go through the links' rings, and not through one segment that all ranks map. The
// signatures need the links in any case, since a rank that made another call reads only those, and
// a small input shares its cache lines with its signature.

#include <array>
#include <memory>

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

// `inputs` holds a block of the size of `output` for each rank.
void reduceInOrder(Bytes output, const std::byte* inputs, int ranks, std::byte* partial,
                   const Reducer& reducer) {
  const size_t count = output.size() / reducer.kernels.size;
  for (int rank = 1; rank < ranks; ++rank) {
    const bool fromPartial = rank > 1;
    const bool toPartial = rank < ranks - 1;
    const Combine combine = reducer.kernels.combine[toPartial ? 1 : 0][fromPartial ? 1 : 0];
    combine(toPartial ? partial : output.data(), fromPartial ? partial : inputs,
            inputs + rank * output.size(), count, toPartial ? 1 : reducer.divisor);
  }
}

}  // namespace

Schedule oneShot(Team team, Bytes data, Reducer reducer) {
  const size_t inputBytes = team.size * data.size();
  const size_t partialBytes = data.size() / reducer.kernels.size * reducer.kernels.partialSize;
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(inputBytes + partialBytes);

  std::array<Send, kMaxOneShotRanks - 1> sends;
  std::array<Receive, kMaxOneShotRanks - 1> receives;
  for (int distance = 1; distance < team.size; ++distance) {
    const int source = team.after(-distance);
    sends.at(distance - 1) = {team.after(distance), data};
    receives.at(distance - 1) = {source, scratch.get() + source * data.size(), data.size()};
  }
  co_yield {std::span(sends).first(team.size - 1), std::span(receives).first(team.size - 1), data,
            scratch.get() + team.rank * data.size()};
  reduceInOrder(data, scratch.get(), team.size, scratch.get() + inputBytes, reducer);
}

}  // namespace multiworld::collectives
