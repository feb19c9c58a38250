#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "world/world.h"

namespace multiworld {

// Implements Backend::split for any backend of `parent`. Null if this member is not in `ranks`.
c10::intrusive_ptr<c10d::Backend> splitWorld(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>& options);

}  // namespace multiworld
