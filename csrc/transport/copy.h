#pragma once

#include "base/bytes.h"

namespace multiworld::transport {

// What is written with this much still to follow will have left the cache before anyone reads it.
inline constexpr size_t kBeyondCache = 4 * kMiB;

// Copies one piece of a long transfer, which has `remaining` bytes to go, this piece included.
//
// memcpy sees only the piece, and so would pull every line of the destination into the cache before
// overwriting it. Beyond kBeyondCache this streams straight to memory.
void copyPiece(std::byte* to, ConstBytes piece, size_t remaining);

}  // namespace multiworld::transport
