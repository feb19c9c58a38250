#pragma once

// NH, the universal hash of UMAC, over rows of 4 KiB. It runs at the speed of memory, and a GPU can
// compute it with a few element-wise kernels. multiworld/_codec/digest.py has that version.

#include <array>
#include <cstdint>
#include <span>

#include "base/bytes.h"

namespace multiworld {

inline constexpr size_t kRowWords = 1024;
inline constexpr size_t kRowBytes = kRowWords * sizeof(uint32_t);
inline constexpr size_t kRowKeys = 3;

using Row = std::array<uint32_t, kRowWords>;
using RowKeys = std::array<Row, kRowKeys>;
using RowHash = std::array<uint64_t, kRowKeys>;

// A key is added to the row, word by word. The two halves of that sum are multiplied word by word,
// and the 64-bit products are summed. `hashes` has one entry per row of `data`, whose last row is
// padded with zeros.
void hashRows(ConstBytes data, const RowKeys& keys, std::span<RowHash> hashes);

}  // namespace multiworld
