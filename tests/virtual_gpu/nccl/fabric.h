#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "cuda/signal.h"

namespace virtual_gpu {

inline constexpr int kMostRanks = 16;

struct UniqueId {
  int segment;
  uint64_t token;
  char unused[112];
};
static_assert(sizeof(UniqueId) == 128);

// What the ranks of one communicator share. Like NVLink, it never tells of a peer's death. It
// starts as zeros, and only the pages that are touched take memory.
struct Fabric {
  // The value that each rank gives to an exchange between the hosts.
  struct Note {
    uint64_t place;  // Its host and GPU.
    int color;
    int key;
    UniqueId id;
  };

  struct Member {
    Signal signal;  // Notified of every change that this rank may be waiting for.
    std::atomic<uint64_t> exchanges;
    std::atomic<uint32_t> collectivesConnected;  // A bit for each kind.
    std::atomic<uint32_t> sendsConnected;        // A bit for each peer.
    std::atomic<uint32_t> receivesConnected;
    Note notes[2];
  };

  struct Pipe {
    std::atomic<uint64_t> written;
    std::atomic<uint64_t> read;
    char bytes[1 << 18];
  };

  // How many collectives a rank had launched on its other communicators before one on this.
  struct Launch {
    static constexpr int kOthers = 8;
    std::atomic<uint64_t> number;
    std::atomic<uint64_t> tokens[kOthers];
    std::atomic<uint64_t> counts[kOthers];
  };
  static constexpr int kKeptLaunches = 64;

  uint64_t token;
  Member members[kMostRanks];
  Launch launches[kMostRanks][kKeptLaunches];
  Pipe collectives[kMostRanks][kMostRanks];
  Pipe transfers[kMostRanks][kMostRanks];
};

// Makes a fabric, which lasts while some process has it attached. Returns false on failure.
bool createFabric(UniqueId& id);

// Null if the fabric is gone, because its creator has died or given up.
Fabric* attachFabric(const UniqueId& id);
void detachFabric(Fabric* fabric);

}  // namespace virtual_gpu
