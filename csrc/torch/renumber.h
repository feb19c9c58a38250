#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace multiworld {

// Gives a group of ours, and its backends, the rank and size of a new epoch.
void renumber(c10d::ProcessGroup& group, int rank, int size);

// The same for a backend alone, which is all that torch 2.14 and later ask.
void renumberBackend(c10d::Backend& backend, int rank, int size);

}  // namespace multiworld
