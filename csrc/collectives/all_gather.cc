// Every rank sends its block directly to every other. That moves no more bytes than the ring
// algorithm, in one step instead of size - 1, and no rank waits for another to forward data.

#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule allGather(Team team, ConstBytes input, Blocks outputs, bool zeroCopy) {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (int distance = 1; distance < team.size; ++distance) {
    const int source = team.after(-distance);
    sends.push_back({team.after(distance), input, zeroCopy});
    receives.push_back({source, outputs[source].data(), outputs[source].size()});
  }
  co_yield {sends, receives, input, outputs[team.rank].data()};
}

}  // namespace multiworld::collectives
