#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "nccl/settings.h"

namespace multiworld {

// How one backend treats CUDA tensors.
struct GpuOptions {
  bool stagedThroughHost = false;  // They go through the host engine, and NCCL is not used.
  bool allowsGraphs = false;
  bool blockingWait = false;  // Work::wait() always waits on the host for the result.
  bool timing = false;

  // Torch made the group, so its program may be written for backend="nccl", where the first
  // collective blocks until its launch and a failure cannot go unnoticed.
  bool dropIn = false;

  Duration connectTimeout = kForever;
  std::vector<uint64_t> globalRanks{};  // For traces, in the first epoch. Empty means 0, 1, 2...
  nccl::Settings nccl{};
};

}  // namespace multiworld
