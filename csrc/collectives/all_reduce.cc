// Small data uses recursive doubling, in log2(size) steps, or on one host a single step if it is
// very small. Large data uses a reduce-scatter and an all-gather, which move the fewest bytes. For
// two ranks, a single exchange is best at any size.

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

// If a rank sends more than this in all, the extra copies cost more than the steps that they save.
bool suitsOneShot(Team team, Bytes data) {
  constexpr size_t kMaxBytesSent = 4 * kKiB;
  return team.oneHost && team.size <= kMaxOneShotRanks &&
         data.size() * (team.size - 1) <= kMaxBytesSent;
}

// Recursive doubling sends partial results, so 16-bit floats are exchanged as float32 throughout.
Schedule widenedDoubling(Team team, Bytes data, Reducer reducer) {
  const size_t count = data.size() / reducer.kernels.size;
  std::vector<std::byte> wide(count * reducer.kernels.partialSize);
  reducer.kernels.widen(wide.data(), data.data(), count);
  Schedule inner =
      recursiveDoubling(team, wide, Reducer::of(DType::kFloat32, reducer.reduction, team.size));
  while (const Step* step = inner.next()) co_yield *step;
  reducer.kernels.narrow(data.data(), wide.data(), count);
}

// On one host the data goes in segments, so that a reduced block is still in cache when it is sent.
// Copying it from the cache is faster than a zero-copy send.
Schedule reduceScatterAllGather(Team team, Bytes data, Reducer reducer) {
  constexpr size_t kCachedBlock = 128 * kKiB;
  const size_t segment = team.oneHost ? kCachedBlock * team.size : data.size();
  for (size_t offset = 0; offset < data.size(); offset += segment) {
    const std::vector<Bytes> blocks = split(slice(data, offset, segment), team.size);
    Schedule reducing = reduceScatter(team, blocks, blocks[team.rank], reducer);
    while (const Step* step = reducing.next()) co_yield *step;
    Schedule gathering = allGather(team, blocks[team.rank], blocks, /*zeroCopy=*/false);
    while (const Step* step = gathering.next()) co_yield *step;
  }
}

}  // namespace

Schedule allReduce(Team team, Bytes data, Reducer reducer) {
  if (team.size <= 2) return recursiveDoubling(team, data, reducer);
  if (suitsOneShot(team, data)) return oneShot(team, data, reducer);
  if (data.size() > kSmallCollectiveBytes) return reduceScatterAllGather(team, data, reducer);
  return reducer.widens() ? widenedDoubling(team, data, reducer)
                          : recursiveDoubling(team, data, reducer);
}

}  // namespace multiworld::collectives
