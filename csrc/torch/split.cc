#include "torch/split.h"

#include <algorithm>

#include "torch/hooks.h"
#include "torch/process_group.h"

namespace multiworld {

c10::intrusive_ptr<c10d::Backend> splitWorld(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const std::shared_ptr<Epoch> epoch = parent->epoch();
  for (const int rank : ranks) checkedRank(rank, epoch->size(), "member of a split");
  if (std::ranges::count(ranks, epoch->rank()) == 0) return nullptr;
  return hooks.split(*parent, store, ranks, options);
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupMultiWorld::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  epoch();  // Throws if this backend's ranks are out of date.
  return splitWorld(world(), store, ranks, opts);
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupMultiWorld::merge(
    const c10::intrusive_ptr<c10d::Store>& store,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts, const int& rank, const int& size) {
  return hooks.merge(*world(), store, rank, size, *opts);
}

}  // namespace multiworld
