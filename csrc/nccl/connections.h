#pragma once

#include <cstdint>
#include <unordered_set>

#include "nccl/task.h"

namespace multiworld::nccl {

// Tracks which connections a communicator has set up, to predict whether a launch will block on a
// peer. NCCL connects lazily, and the peers must take part: once per peer and direction for
// transfers, and once per algorithm for collectives. The algorithm depends on the collective's kind
// and size.
//
// After a wrong prediction the caller blocks inside NCCL until the peers make their calls or the
// epoch ends, as every first call does with ProcessGroupNCCL.
class Connections {
 public:
  // How likely a launch is to need a new connection.
  enum class Need : uint8_t {
    kNone,
    kUnlikely,  // A collective of a known kind, in a new range of sizes.
    kLikely,    // The first collective of its kind, or the first transfer in its direction.
  };

  Need needOf(const Kernel& kernel) const;
  void add(const Kernel& kernel);

 private:
  std::unordered_set<uint64_t> established_;
};

}  // namespace multiworld::nccl
