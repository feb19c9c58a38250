#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace multiworld::collectives {

// Which ranks share a host. Hosts are numbered in the order of their lowest ranks, so every rank
// derives the same numbers.
class Topology {
 public:
  // Takes the id of each rank's host.
  explicit Topology(std::span<const uint64_t> hostIds);

  int hosts() const { return static_cast<int>(ranks_.size()); }
  int hostOf(int rank) const { return hosts_[rank]; }

  // In ascending order. The first is the host's leader.
  std::span<const int> ranksOn(int host) const { return ranks_[host]; }

  // The host `distance` after `host` in the ring of hosts. The distance may be negative.
  int hostAfter(int host, int distance) const {
    return (host + distance % hosts() + hosts()) % hosts();
  }

  // The number of ranks on the host that has the fewest.
  int fewestRanks() const { return fewestRanks_; }

  // Whether schedules should treat all ranks alike. On up to four hosts of one rank each, direct
  // transfers send no more bytes than a ring, take fewer steps and need at most one more link.
  bool isFlat() const;

 private:
  std::vector<int> hosts_;               // By rank.
  std::vector<std::vector<int>> ranks_;  // By host.
  int fewestRanks_ = 0;
};

}  // namespace multiworld::collectives
