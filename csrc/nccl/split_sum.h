#pragma once

#include <cstdint>

#include "collectives/algorithms.h"

namespace multiworld::nccl {

// A checksum over the split sizes of an all_to_all. Each rank adds the sizes that it sends and
// subtracts those that it expects, so the sum over all ranks is zero if all sizes agree. This check
// takes one message per rank, whereas comparing each block would take one per pair of ranks.
struct SplitSum {
  static SplitSum of(const collectives::Call& call, collectives::Team team);

  void add(const SplitSum& other);

  // Call this on the sum over all ranks. Throws a mismatch Fault unless the sum is zero.
  void requireZero(const collectives::Signature& call, int size) const;

  // The sums are modulo 2^64. If exactly one block differs, `bytes` is the difference in size and
  // `weighted` / `bytes` is the block's number.
  uint64_t hashed = 0;  // Each size times a hash of its block's number.
  uint64_t bytes = 0;
  uint64_t weighted = 0;  // Each size times its block's number.
};

}  // namespace multiworld::nccl
