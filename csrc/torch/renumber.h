#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace multiworld {

// Gives a group of ours, and its backends, the rank and size of a new epoch.
void renumber(c10d::ProcessGroup& group, int rank, int size);

}  // namespace multiworld
