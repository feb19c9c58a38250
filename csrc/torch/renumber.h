#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace multiworld {

// Sets the rank and size of one of our groups, and of its backends, to those of a new epoch.
void renumber(c10d::ProcessGroup& group, int rank, int size);

}  // namespace multiworld
