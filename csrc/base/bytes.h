#pragma once

#include <cstddef>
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

}  // namespace multiworld
