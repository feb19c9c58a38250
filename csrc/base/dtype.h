#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace multiworld {

// The values of DType and Reduction are part of the wire protocol.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kOpaque,  // Any other type. Its bytes can be transferred but not reduced.
  kCount,
};

enum class Reduction : uint8_t { kNone, kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor, kCount };

size_t sizeOf(DType dtype);

// Out-of-range values are allowed here, because they may come from a peer.
std::string_view nameOf(DType dtype);
std::string_view nameOf(Reduction reduction);

}  // namespace multiworld
