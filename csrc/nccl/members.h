#pragma once

#include <numeric>
#include <vector>

#include "base/transfer.h"

namespace multiworld::nccl {

// The ranks of one communicator: either all members of the world, or a pair of a sender and a
// receiver. The pair for a rank's transfers to itself has only that rank.
struct Members {
  static Members ofWorld(int rank, int size) {
    Members members{std::vector<int>(size), rank, false};
    std::iota(members.ranks.begin(), members.ranks.end(), 0);
    return members;
  }

  static Members ofPair(int rank, Transfer::Direction direction) {
    const auto [peer, outgoing] = direction;
    if (peer == rank) return {{rank}, 0, true};
    return outgoing ? Members{{rank, peer}, 0, true} : Members{{peer, rank}, 1, true};
  }

  int size() const { return static_cast<int>(ranks.size()); }

  // Converts the world rank of a transfer's peer to its rank in the communicator.
  int indexOf(int peer) const { return isPair ? size() - 1 - commRank : peer; }

  std::vector<int> ranks;  // World ranks, indexed by rank in the communicator.
  int commRank = 0;        // This member's rank in the communicator.
  bool isPair = false;
};

}  // namespace multiworld::nccl
