#pragma once

#include <numeric>
#include <vector>

#include "nccl/task.h"

namespace multiworld::nccl {

// Who is in one communicator: the whole world, or the sender and the receiver of a pair,
// who may be the same.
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

  // The rank in the communicator of a transfer's peer.
  int indexOf(int peer) const { return isPair ? size() - 1 - own : peer; }

  std::vector<int> ranks;  // In the world, by rank in the communicator.
  int own = 0;             // This member's rank in the communicator.
  bool isPair = false;
};

}  // namespace multiworld::nccl
