#pragma once

// Calls and layouts for the tests that run schedules without links.

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.h"
#include "collectives/algorithms.h"
#include "collectives/topology.h"

namespace multiworld::testing {

// The host of each rank.
using Layout = std::vector<uint64_t>;

// Consecutive ranks fill hosts of these sizes.
inline Layout packedLayout(const std::vector<int>& sizes) {
  Layout layout;
  for (size_t host = 0; host < sizes.size(); ++host) layout.insert(layout.end(), sizes[host], host);
  return layout;
}

// Every way to put `size` ranks on hosts.
inline std::vector<Layout> everyLayout(int size) {
  if (size == 1) return {{0}};
  std::vector<Layout> layouts;
  for (const Layout& shorter : everyLayout(size - 1)) {
    for (uint64_t host = 0; host <= std::ranges::max(shorter) + 1; ++host) {
      layouts.emplace_back(shorter).push_back(host);
    }
  }
  return layouts;
}

inline std::string describeLayout(const Layout& layout) {
  std::string text = "hosts";
  for (const uint64_t host : layout) text += concat(" ", host);
  return text;
}

inline collectives::Team teamIn(const collectives::Topology& topology, int rank, size_t size) {
  return {rank, static_cast<int>(size), topology.hosts() == 1,
          topology.isFlat() ? nullptr : &topology};
}

// A call of any kind, whose data is all of `memory`. If the kind has lists, `blocks` gives their
// sizes in bytes, and the rank's own buffer is its block.
inline collectives::Call callOn(Bytes memory, collectives::Call call, int rank,
                                const std::vector<size_t>& blocks) {
  using enum collectives::Kind;
  const auto isAnyOf = [&](auto... kinds) { return ((call.kind == kinds) || ...); };
  if (!isAnyOf(kAllReduce, kReduce, kReduceScatter)) call.reduction = Reduction::kNone;
  if (!isAnyOf(kBroadcast, kReduce, kGather, kScatter)) call.root = -1;
  if (isAnyOf(kAllReduce, kReduce, kBroadcast)) call.own = memory;
  if (isAnyOf(kAllReduce, kReduce, kBroadcast, kBarrier)) return call;

  std::vector<Bytes> list;
  for (const size_t bytes : blocks) {
    list.push_back(memory.first(bytes));
    memory = memory.subspan(bytes);
  }
  if (!isAnyOf(kAllToAll)) call.own = list[rank];
  const bool isRoot = rank == call.root;
  if (isAnyOf(kReduceScatter, kAllToAll) || (isAnyOf(kScatter) && isRoot)) call.sent = list;
  if (isAnyOf(kAllGather, kAllToAll) || (isAnyOf(kGather) && isRoot)) call.received = list;
  return call;
}

}  // namespace multiworld::testing
