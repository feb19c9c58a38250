#pragma once

// Copies for long transfers that move in pieces. memcpy sees only one piece, so it loads every
// cache line of the destination before overwriting it. These functions know how many bytes are
// `remaining` in the transfer, this piece included, and use non-temporal stores where that is
// faster.

#include "base/bytes.h"

namespace multiworld::transport {

// Data that is followed by more than this will be evicted from the cache before anyone reads it.
inline constexpr size_t kCacheBypassBytes = 4 * kMiB;

// Copies into a caller's buffer.
void copyToBuffer(std::byte* to, ConstBytes piece, size_t remaining);

// Copies into a ring during one-way traffic, when the ring's cache lines all belong to the reader.
void copyToRing(std::byte* to, ConstBytes piece, size_t remaining);

}  // namespace multiworld::transport
