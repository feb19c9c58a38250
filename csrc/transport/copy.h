#pragma once

// memcpy sees only one piece of a long transfer, and so pulls every line of the destination into
// the cache before overwriting it. These know the `remaining` bytes, this piece included, and
// stream straight to memory where that pays.

#include "base/bytes.h"

namespace multiworld::transport {

// What is written with this much still to follow will have left the cache before anyone reads it.
inline constexpr size_t kBeyondCache = 4 * kMiB;

// Into a caller's buffer.
void copyPiece(std::byte* to, ConstBytes piece, size_t remaining);

// Into a ring while data flows one way only, so that all of it lies in the reader's cache.
void copyToReader(std::byte* to, ConstBytes piece, size_t remaining);

}  // namespace multiworld::transport
