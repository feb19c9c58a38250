#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule gather(Team team, ConstBytes input, Blocks outputs, int root) {
  if (team.rank != root) {
    const Send send{root, input};
    co_yield {.sends = {&send, 1}};
    co_return;
  }
  std::vector<Receive> receives;
  for (int distance = 1; distance < team.size; ++distance) {
    const int source = team.after(distance);
    receives.push_back({source, outputs[source].data(), outputs[source].size()});
  }
  co_yield {{}, receives, input, outputs[root].data()};
}

}  // namespace multiworld::collectives
