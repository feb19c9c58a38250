#pragma once

#include <vector>

namespace multiworld {

// Returns the sorted ranks that `rank` watches: those at distance +-2^k around the ring of ranks.
// That is everyone in a world of up to 5, and 19 of 1,024. Gossip needs about log2(size) hops.
//
// `gone` has one flag per rank. A neighbour that is gone is replaced by the next member in the same
// direction, so the rest stay connected however many go. While nobody is gone, watching is mutual.
std::vector<int> neighboursOf(int rank, const std::vector<bool>& gone);

}  // namespace multiworld
