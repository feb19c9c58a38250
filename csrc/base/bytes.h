#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace multiworld {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

template <typename T>
Bytes bytesOf(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

inline bool overlap(ConstBytes left, ConstBytes right) {
  const std::less<> before;
  return !left.empty() && !right.empty() && before(left.data(), right.data() + right.size()) &&
         before(right.data(), left.data() + left.size());
}

// The memory from a tensor's first element to its last, and whether an operation writes to it.
struct Extent {
  Bytes memory;
  bool written = false;
};

}  // namespace multiworld
