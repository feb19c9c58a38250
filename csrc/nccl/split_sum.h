#pragma once

#include <cstdint>

#include "collectives/algorithms.h"

namespace multiworld::nccl {

// A checksum over the block sizes of an all_to_all. Each rank adds what it sends and subtracts what
// it expects, so the sum over all ranks is zero if every block has the size that its receiver
// expects. Checking that takes one message per rank, where comparing each block takes one per pair.
struct SplitSum {
  static SplitSum of(const collectives::Call& call, collectives::Team team);

  void add(const SplitSum& other);

  // For the sum over all ranks. Throws the Fault for a mismatch unless it is zero.
  void requireZero(const collectives::Signature& call, int size) const;

  // All three wrap around. If just one block differs, the last two tell which, and by how much.
  uint64_t hashed = 0;  // Bytes, times a hash of the block's number.
  uint64_t bytes = 0;
  uint64_t located = 0;  // Bytes, times the block's number.
};

}  // namespace multiworld::nccl
