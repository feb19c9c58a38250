#pragma once

#include <string>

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
  // Whether NCCL may use PXN, which the environment can disable.
  bool pxnEnabled = true;
};

}  // namespace multiworld::nccl
