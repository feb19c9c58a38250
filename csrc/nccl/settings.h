#pragma once

#include <string>

#include "base/clock.h"
#include "nccl/api.h"

namespace multiworld::nccl {

// How one world sets up its communicators and their streams.
struct Settings {
  bool highPriority = false;
  bool blocking = true;  // NCCL starts a thread for every launch on a nonblocking communicator.
  int cgaClusterSize = kUnset;
  int minCTAs = kUnset;
  int maxCTAs = kUnset;
  std::string netName{};
  bool relaysThroughNeighbours = true;  // NCCL's PXN. The environment can turn it off.
};

}  // namespace multiworld::nccl
