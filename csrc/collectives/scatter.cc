#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule scatter(Team team, Blocks inputs, Bytes output, int root) {
  if (team.rank != root) {
    const Receive receive{root, output.data(), output.size()};
    co_yield {.receives = {&receive, 1}};
    co_return;
  }
  std::vector<Send> sends;
  for (int distance = 1; distance < team.size; ++distance) {
    sends.push_back({team.after(distance), inputs[team.after(distance)]});
  }
  co_yield {sends, {}, inputs[root], output.data()};
}

}  // namespace multiworld::collectives
