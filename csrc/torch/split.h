#pragma once

// Worlds that torch makes from an existing group: of some of its members, or with other processes.

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "world/world.h"

namespace multiworld {

// Founds the world of ProcessGroup::splitGroup, in a process that is one of `ranks`. Names and
// settings belong to the interpreter, which sets this before the first world exists.
using SplitHook = c10::intrusive_ptr<c10d::Backend> (*)(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>&,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>&);
inline SplitHook splitHook = nullptr;

// The same for ProcessGroup::mergeRemoteGroup, whose world has the settings of `parent`.
using MergeHook = c10::intrusive_ptr<c10d::Backend> (*)(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>&, int rank,
    int size, const c10::intrusive_ptr<c10d::Backend::Options>&);
inline MergeHook mergeHook = nullptr;

// Backend::split for any backend of `parent`. Null if this member is not one of `ranks`.
c10::intrusive_ptr<c10d::Backend> splitWorld(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>& options);

}  // namespace multiworld
