// Small data goes directly to the root. Large data uses a reduce-scatter and a gather, one segment
// at a time. The other ranks reduce into scratch memory, so that their input is not modified.

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

Schedule directReduce(Team team, Bytes data, Reducer reducer, int root) {
  if (team.rank != root) {
    const Send send{root, data};
    co_yield {.sends = {&send, 1}};
    co_return;
  }
  std::vector<std::byte> scratch;
  if (reducer.widens() && team.size > 2) {
    scratch.resize(data.size() / reducer.kernels.size * reducer.kernels.partialSize);
  }
  const std::vector<Receive> receives = reduceFromAll(
      team, data, scratch.empty() ? data.data() : scratch.data(), data.data(), reducer);
  co_yield {.receives = receives};
}

Schedule reduceScatterGather(Team team, Bytes data, Reducer reducer, int root) {
  std::vector<std::byte> scratch;
  const size_t segment = kScratchBytes * team.size;
  for (size_t offset = 0; offset < data.size(); offset += segment) {
    const std::vector<Bytes> blocks = split(slice(data, offset, segment), team.size);
    Bytes result = blocks[team.rank];
    if (team.rank != root) {
      scratch.resize(result.size());
      result = scratch;
    }
    Schedule reducing = reduceScatter(team, blocks, result, reducer);
    while (const Step* step = reducing.next()) co_yield *step;
    Schedule gathering = gather(team, result, blocks, root);
    while (const Step* step = gathering.next()) co_yield *step;
  }
}

}  // namespace

Schedule reduce(Team team, Bytes data, Reducer reducer, int root) {
  const bool small = team.size <= 2 || data.size() <= kSmallCollectiveBytes;
  return small ? directReduce(team, data, reducer, root)
               : reduceScatterGather(team, data, reducer, root);
}

}  // namespace multiworld::collectives
