#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <vector>

#include "cuda/work.h"
#include "nccl/fabric.h"

namespace virtual_gpu {

// The first five values are those of ncclRedOp_t.
enum Op : int { kSum, kProduct, kMax, kMin, kAvg, kPreMulSum };

// The factor of a PreMulSum, in the type of the data. It is here unless it lies on the device.
struct Factor {
  int type = 0;
  const char* onDevice = nullptr;
  alignas(8) std::array<char, 8> value{};
};

struct Call {
  enum Kind { kAllReduce, kBroadcast, kReduce, kAllGather, kReduceScatter, kSend, kRecv };

  bool isTransfer() const { return kind == kSend || kind == kRecv; }
  bool reduces() const { return kind == kAllReduce || kind == kReduce || kind == kReduceScatter; }

  Kind kind;
  const char* input;
  char* output;
  size_t count;
  int type;
  int op = kSum;
  int peer = 0;  // Or the root.
  Factor factor{};
};

std::vector<Access> accessesOf(const std::vector<Call>& calls, int rank, int size);

// Runs one group of calls. It compares nothing, waits for ever, and when `aborted` is raised it
// returns normally over garbage.
void runKernel(const std::vector<Call>& calls, Fabric& fabric, int rank, int size,
               const std::atomic<bool>& aborted);

}  // namespace virtual_gpu
