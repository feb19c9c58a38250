// Small data goes by doubling, in log2(size) steps. Large data is reduce-scattered and then
// all-gathered, which moves the fewest bytes. For two ranks one exchange is best on both counts.

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

// Partial results cross the wire here, so for 16-bit floats the whole exchange is in float32.
Schedule widenedDoubling(Team team, Bytes data, Reducer reducer) {
  const size_t count = data.size() / reducer.kernels.size;
  std::vector<std::byte> wide(count * reducer.kernels.partialSize);
  reducer.kernels.widen(wide.data(), data.data(), count);
  Schedule inner = doubling(team, wide, Reducer::of(DType::kFloat32, reducer.reduction, team.size));
  while (const Step* step = inner.next()) co_yield *step;
  reducer.kernels.narrow(data.data(), wide.data(), count);
}

// On one host it goes in segments, so that a block is sent on while it is still in cache. Copying
// it from there costs less than lending it.
Schedule scatterThenGather(Team team, Bytes data, Reducer reducer) {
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
  if (team.size <= 2) return doubling(team, data, reducer);
  if (data.size() > kSmallCollective) return scatterThenGather(team, data, reducer);
  return reducer.widens() ? widenedDoubling(team, data, reducer) : doubling(team, data, reducer);
}

}  // namespace multiworld::collectives
