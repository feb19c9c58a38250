#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace imitation {

inline constexpr int kMostRanks = 8;

// What the ranks of one communicator share. Like NVLink, it never tells of a peer's death.
struct Fabric {
  struct Pipe {
    std::atomic<uint64_t> written;
    std::atomic<uint64_t> read;
    std::atomic<bool> senderCame;
    std::atomic<bool> receiverCame;
    char bytes[1 << 16];
  };

  std::atomic<int> arrived;
  Pipe collectives[kMostRanks][kMostRanks];
  Pipe transfers[kMostRanks][kMostRanks];
};

struct Call {
  enum Kind { kAllReduce, kBroadcast, kReduce, kAllGather, kReduceScatter, kSend, kRecv };

  Kind kind;
  const char* input;
  char* output;
  size_t count;
  int type;
  int op = 0;
  int peer = 0;  // Or the root.
};

size_t sizeOfType(int type);

// Runs one group of calls. It compares nothing, waits for ever, and when `aborted` is raised it
// returns normally over garbage.
void runKernel(const std::vector<Call>& calls, Fabric& fabric, int rank, int size,
               const std::atomic<bool>& aborted);

}  // namespace imitation
