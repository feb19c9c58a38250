#include <algorithm>

#include "collectives/algorithms.h"
#include "collectives/two_level.h"

namespace multiworld::collectives {

Schedule barrier(Team team) {
  return team.topology != nullptr ? leaderAllReduce(team, {}, {}) : recursiveDoubling(team, {}, {});
}

// In a small team, empty messages extend the first step to all pairs of ranks, which adds no
// latency. In a large team that would open too many links, so a barrier runs first.
Schedule withMismatchCheck(Team team, Schedule schedule) {
  constexpr int kMaxAllPairsTeam = 4;
  if (team.size > kMaxAllPairsTeam) {
    Schedule opening = barrier(team);
    while (const Step* step = opening.next()) co_yield *step;
  } else {
    Step first = *schedule.next();
    std::vector<Send> sends(first.sends.begin(), first.sends.end());
    std::vector<Receive> receives(first.receives.begin(), first.receives.end());
    for (int distance = 1; distance < team.size; ++distance) {
      const int peer = team.after(distance);
      if (std::ranges::count(sends, peer, &Send::peer) == 0) sends.push_back({peer});
      if (std::ranges::count(receives, peer, &Receive::peer) == 0) receives.push_back({peer});
    }
    first.sends = sends;
    first.receives = receives;
    co_yield first;
  }
  while (const Step* step = schedule.next()) co_yield *step;
}

}  // namespace multiworld::collectives
