#pragma once

// Copies for transfers that move in pieces. memcpy sees only one piece, whereas these functions may
// know how many bytes are `remaining` in the transfer, this piece included.

#include "base/bytes.h"

namespace multiworld::transport {

// Data that is followed by more than this will be evicted from the cache before anyone reads it.
inline constexpr size_t kCacheBypassBytes = 4 * kMiB;

// Copies with ordinary stores.
void copyCached(std::byte* to, ConstBytes piece, size_t remaining);

// Writes straight to memory, without first loading the cache lines of the destination.
void copyNonTemporal(std::byte* to, ConstBytes piece);

// Copies into a caller's buffer.
inline void copyToBuffer(std::byte* to, ConstBytes piece, size_t remaining) {
  remaining > kCacheBypassBytes ? copyNonTemporal(to, piece) : copyCached(to, piece, remaining);
}

}  // namespace multiworld::transport
