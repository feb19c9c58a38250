#pragma once

// Copies for transfers that move in pieces.

#include "base/bytes.h"

namespace multiworld::transport {

// Data that is followed by more than this will be evicted from the cache before anyone reads it.
inline constexpr size_t kCacheBypassBytes = 4 * kMiB;

// Like memcpy, but at the same speed for any two addresses.
void copyCached(std::byte* to, ConstBytes piece);

// Writes straight to memory, without first loading the cache lines of the destination.
void copyNonTemporal(std::byte* to, ConstBytes piece);

// Copies into a caller's buffer. memcpy would see only one piece, whereas this function knows how
// many bytes are `remaining` in the transfer, this piece included.
inline void copyToBuffer(std::byte* to, ConstBytes piece, size_t remaining) {
  remaining > kCacheBypassBytes ? copyNonTemporal(to, piece) : copyCached(to, piece);
}

}  // namespace multiworld::transport
