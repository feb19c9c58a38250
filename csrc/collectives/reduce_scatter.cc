// Every rank sends each block directly to the rank that owns it, which reduces the blocks in a
// fixed order. Partial results are never sent, so they can be wider than the data at no cost on the
// wire. Wider results need scratch memory, and the blocks then go in segments that fit it.

#include <algorithm>
#include <memory>

#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule reduceScatter(Team team, Blocks inputs, Bytes output, Reducer reducer) {
  if (team.size == 1) {
    co_yield {.copyFrom = inputs[0], .copyTo = output.data()};
    co_return;
  }
  const size_t longest = std::ranges::max(inputs, {}, &Bytes::size).size();
  size_t segment = longest;
  std::unique_ptr<std::byte[]> scratch;
  if (reducer.widens() && team.size > 2) {
    const size_t growth = reducer.kernels.partialSize / reducer.kernels.size;
    segment = std::min(longest, kScratchBytes / growth);
    scratch = std::make_unique_for_overwrite<std::byte[]>(segment * growth);
  }

  size_t offset = 0;
  do {
    std::vector<Send> sends;
    for (int distance = 1; distance < team.size; ++distance) {
      const int owner = team.after(distance);
      sends.push_back({owner, slice(inputs[owner], offset, segment)});
    }
    std::byte* const result = slice(output, offset, segment).data();
    const std::vector<Receive> receives =
        reduceFromAll(team, slice(inputs[team.rank], offset, segment),
                      scratch ? scratch.get() : result, result, reducer);
    co_yield {sends, receives};
    offset += segment;
  } while (offset < longest);
}

}  // namespace multiworld::collectives
