// Small data goes down a tree. Large data is scattered in blocks, which the other ranks then
// all-gather among themselves, so that the root sends each byte only once.

#include "collectives/algorithms.h"

namespace multiworld::collectives {
namespace {

// This rank's number when the root counts as 0.
int relativeRank(Team team, int root) {
  return (team.rank - root + team.size) % team.size;
}

// The tree is ternary, so that up to four ranks need only one step.
Schedule treeBroadcast(Team team, Bytes data, int root) {
  constexpr int kChildren = 3;
  const Team fromRoot{root, team.size};
  const int relative = relativeRank(team, root);
  if (relative > 0) {
    const Receive receive{fromRoot.after((relative - 1) / kChildren), data.data(), data.size()};
    co_yield {.receives = {&receive, 1}};
  }
  std::vector<Send> sends;
  for (int child = kChildren * relative + 1; child <= kChildren * (relative + 1); ++child) {
    if (child < team.size) sends.push_back({fromRoot.after(child), data});
  }
  co_yield {.sends = sends};
}

Schedule scatterAllGather(Team team, Bytes data, int root) {
  const Team fromRoot{root, team.size};
  const std::vector<Bytes> blocks = split(data, team.size - 1);
  const int relative = relativeRank(team, root);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  if (relative > 0) {
    const Receive receive{root, blocks[relative - 1].data(), blocks[relative - 1].size()};
    co_yield {.receives = {&receive, 1}};
  }
  for (int other = 1; other < team.size; ++other) {
    if (other == relative) continue;
    const int peer = fromRoot.after(other);
    const Bytes theirs = blocks[other - 1];
    sends.push_back({peer, relative == 0 ? theirs : blocks[relative - 1]});
    if (relative > 0) receives.push_back({peer, theirs.data(), theirs.size()});
  }
  co_yield {sends, receives};
}

}  // namespace

Schedule broadcast(Team team, Bytes data, int root) {
  const bool small = team.size <= 2 || data.size() <= kSmallCollectiveBytes;
  return small ? treeBroadcast(team, data, root) : scatterAllGather(team, data, root);
}

}  // namespace multiworld::collectives
