// Small data spreads down a tree. Large data is dealt out in blocks, which the receivers then
// trade, so that the root sends each byte once.

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

// Ranks are counted from the root here.
int placeOf(Team team, int root) {
  return (team.rank - root + team.size) % team.size;
}

// With three children each, a world of four needs one step.
Schedule downTree(Team team, Bytes data, int root) {
  constexpr int kChildren = 3;
  const Team fromRoot{root, team.size};
  const int place = placeOf(team, root);
  if (place > 0) {
    const Receive receive{fromRoot.after((place - 1) / kChildren), data.data(), data.size()};
    co_yield {.receives = {&receive, 1}};
  }
  std::vector<Send> sends;
  for (int child = kChildren * place + 1; child <= kChildren * (place + 1); ++child) {
    if (child < team.size) sends.push_back({fromRoot.after(child), data});
  }
  co_yield {.sends = sends};
}

Schedule dealThenTrade(Team team, Bytes data, int root) {
  const Team fromRoot{root, team.size};
  const std::vector<Bytes> blocks = split(data, team.size - 1);
  const int place = placeOf(team, root);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  if (place > 0) {
    const Receive receive{root, blocks[place - 1].data(), blocks[place - 1].size()};
    co_yield {.receives = {&receive, 1}};
  }
  for (int other = 1; other < team.size; ++other) {
    if (other == place) continue;
    const int peer = fromRoot.after(other);
    const Bytes theirs = blocks[other - 1];
    sends.push_back({peer, place == 0 ? theirs : blocks[place - 1]});
    if (place > 0) receives.push_back({peer, theirs.data(), theirs.size()});
  }
  co_yield {sends, receives};
}

}  // namespace

Schedule broadcast(Team team, Bytes data, int root) {
  const bool small = team.size <= 2 || data.size() <= kSmallCollective;
  return small ? downTree(team, data, root) : dealThenTrade(team, data, root);
}

}  // namespace multiworld::collectives
