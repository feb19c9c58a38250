#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"
#include "nccl/settings.h"

namespace multiworld {

// How one backend treats CUDA tensors.
struct GpuOptions {
  bool stagedThroughHost = false;  // Copy CUDA tensors to the host engine instead of using NCCL.
  bool allowsGraphs = false;
  bool blockingWait = false;  // Work::wait() always waits on the host for the result.
  bool timing = false;

  // The group was created through torch.distributed, so the program may be written for
  // backend="nccl", where the first collective blocks until its launch and a failure cannot go
  // unnoticed.
  bool dropIn = false;

  Duration connectTimeout = kForever;
  // The global ranks that traces show for the first epoch. Empty means 0, 1, 2...
  std::vector<uint64_t> globalRanks{};
  nccl::Settings nccl{};
};

}  // namespace multiworld
