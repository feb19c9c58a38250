#pragma once

#include <vector>

namespace multiworld {

// The members that `rank` watches, in order: those at distance +-2^k round the ring of ranks. That
// is everyone up to 5 members and 19 of 1,024, and news reaches all in about log2(size) hops.
//
// `gone` has one flag per rank. Where a neighbour is gone, the next member in the same direction
// stands in, so those who remain stay connected however many go. With nobody gone, watching is
// mutual.
std::vector<int> neighboursOf(int rank, const std::vector<bool>& gone);

}  // namespace multiworld
