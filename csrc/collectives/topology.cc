#include "collectives/topology.h"

#include <algorithm>
#include <unordered_map>

namespace multiworld::collectives {

Topology::Topology(std::span<const uint64_t> hostIds)
    : fewestRanks_(static_cast<int>(hostIds.size())) {
  std::unordered_map<uint64_t, int> numbers;
  for (const uint64_t id : hostIds) {
    const auto [entry, isNew] = numbers.try_emplace(id, hosts());
    if (isNew) ranks_.emplace_back();
    ranks_[entry->second].push_back(static_cast<int>(hosts_.size()));
    hosts_.push_back(entry->second);
  }
  for (const std::vector<int>& ranks : ranks_) {
    fewestRanks_ = std::min(fewestRanks_, static_cast<int>(ranks.size()));
  }
}

bool Topology::isFlat() const {
  constexpr int kMaxFlatHosts = 4;
  return hosts() == 1 || (ranks_.size() == hosts_.size() && hosts() <= kMaxFlatHosts);
}

}  // namespace multiworld::collectives
