#include "torch/process_group.h"

namespace multiworld {

c10::intrusive_ptr<c10d::Backend> ProcessGroupMultiWorld::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  return c10d::Backend::split(store, ranks, opts);
}

}  // namespace multiworld
