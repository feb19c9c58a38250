#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule allToAll(Team team, Blocks inputs, Blocks outputs) {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (int distance = 1; distance < team.size; ++distance) {
    const int source = team.after(-distance);
    sends.push_back({team.after(distance), inputs[team.after(distance)], /*zeroCopy=*/true});
    receives.push_back({source, outputs[source].data(), outputs[source].size()});
  }
  co_yield {sends, receives, inputs[team.rank], outputs[team.rank].data()};

  // Only the receiver of a block can check its size. The barrier keeps every rank from finishing
  // before all checks have passed.
  Schedule closing = barrier(team);
  while (const Step* step = closing.next()) co_yield *step;
}

}  // namespace multiworld::collectives
