#pragma once

#include "collectives/algorithms.h"
#include "collectives/partition.h"

namespace multiworld::collectives {

// Moves the data of a large all_reduce, all_gather, reduce_scatter, broadcast or reduce round the
// ring of hosts. It does not detect a mismatch, so it must follow a schedule that does. Broadcast
// and all_gather ignore `reducer`.
Schedule pipeline(const Call& call, Team team, Reducer reducer, PipelineLimits limits = {});

}  // namespace multiworld::collectives
