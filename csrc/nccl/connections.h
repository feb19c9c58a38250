#pragma once

#include <cstdint>
#include <unordered_set>

#include "nccl/task.h"

namespace multiworld::nccl {

// Tracks which connections a communicator has made, to predict whether a launch will wait for a
// peer. NCCL connects on first use, with the help of the other ends: once per peer and direction
// for transfers, and once per algorithm for collectives. It picks the algorithm by kind and size.
//
// A wrong prediction blocks the caller inside NCCL until the peers make their calls or the epoch
// ends, as every first call does with torch's own backend.
class Connections {
 public:
  enum class Need : uint8_t {
    kNone,
    kUnlikely,  // A collective of a known kind, in a new range of sizes.
    kLikely,    // The first collective of its kind, or the first transfer in its direction.
  };

  Need needOf(const Kernel& kernel) const;
  void add(const Kernel& kernel);

 private:
  std::unordered_set<uint64_t> made_;
};

}  // namespace multiworld::nccl
