#pragma once

// The schedules for ranks on several hosts. `team.topology` must be set.

#include "collectives/algorithms.h"

namespace multiworld::collectives {

// Whether twoLevelSchedule() takes this kind. In gather, scatter and all_to_all each block has one
// sender and one receiver, so a direct transfer already crosses the network only once.
bool hasTwoLevelSchedule(Kind kind);

// The complete schedule of a call. Throws TypeError as Reducer::of() does.
Schedule twoLevelSchedule(const Call& call, Team team);

// Each host's ranks send their data to its leader, the leaders run recursiveDoubling(), and each
// sends the result back. The peers of each step depend on the topology alone, so this is the
// pattern that detects a mismatch across hosts.
Schedule leaderAllReduce(Team team, Bytes data, Reducer reducer);

}  // namespace multiworld::collectives
