#include "nccl/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "nccl/kernel.h"

namespace virtual_gpu {
namespace {

// A float of at most 16 bits. The 8-bit kinds saturate, and the one with a 4-bit exponent has no
// infinity.
template <typename Bits, int kFraction>
struct Small {
  static constexpr int kSign = 1 << (8 * sizeof(Bits) - 1);
  static constexpr int kOne = 1 << kFraction;
  static constexpr int kBias = kSign / kOne / 2 - 1;
  static constexpr int kNan = kSign - 1;
  static constexpr int kBeyondFinite = kFraction == 3 ? kNan : kSign - kOne;

  Small(float value) {
    int magnitude = std::isnan(value) ? kNan : kBeyondFinite - (sizeof(Bits) == 1);
    if (std::isfinite(value)) {
      const int exponent = std::max(value == 0 ? -kBias : std::ilogb(value), 1 - kBias);
      const int steps = std::lrint(std::ldexp(std::fabs(value), kFraction - exponent));
      magnitude = std::min(magnitude, (exponent + kBias - 1) * kOne + steps);
    }
    bits = (std::signbit(value) ? kSign : 0) | magnitude;
  }

  operator float() const {
    const int magnitude = bits & kNan;
    const int exponent = magnitude / kOne;
    const float steps = magnitude % kOne + (exponent > 0 ? kOne : 0);
    const float value = magnitude < kBeyondFinite
                            ? std::ldexp(steps, std::max(exponent, 1) - kBias - kFraction)
                        : magnitude == kSign - kOne ? INFINITY
                                                    : NAN;
    return bits & kSign ? -value : value;
  }

  Bits bits;
};

struct BFloat16 {
  BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

// Calls `visit` with null pointers to the stored type and to the type in which to compute.
void withType(int type, const auto& visit) {
  const auto as = [&]<typename T, typename Wide = T>() {
    visit(static_cast<T*>(nullptr), static_cast<Wide*>(nullptr));
  };
  switch (type) {
    case 0: return as.template operator()<int8_t>();
    case 1: return as.template operator()<uint8_t>();
    case 2: return as.template operator()<int32_t>();
    case 3: return as.template operator()<uint32_t>();
    case 4: return as.template operator()<int64_t>();
    case 5: return as.template operator()<uint64_t>();
    case 6: return as.template operator()<Small<uint16_t, 10>, float>();
    case 7: return as.template operator()<float>();
    case 8: return as.template operator()<double>();
    case 9: return as.template operator()<BFloat16, float>();
    case 10: return as.template operator()<Small<uint8_t, 3>, float>();
    case 11: return as.template operator()<Small<uint8_t, 2>, float>();
  }
}

}  // namespace

size_t sizeOfType(int type) {
  size_t size = 0;
  withType(type, [&]<typename T>(T*, auto*) { size = sizeof(T); });
  return size;
}

bool isFloatingPoint(int type) {
  return type >= 6;
}

void reduce(int type, int op, const std::vector<const char*>& parts, char* output, size_t count) {
  withType(type, [&]<typename T, typename Wide>(T*, Wide*) {
    for (size_t i = 0; i < count; ++i) {
      Wide total = reinterpret_cast<const T*>(parts[0])[i];
      for (size_t rank = 1; rank < parts.size(); ++rank) {
        const Wide next = reinterpret_cast<const T*>(parts[rank])[i];
        total = op == kProduct ? total * next
                : op == kMax   ? std::max(total, next)
                : op == kMin   ? std::min(total, next)
                               : total + next;
      }
      reinterpret_cast<T*>(output)[i] = op == kAvg ? total / Wide(parts.size()) : total;
    }
  });
}

void multiply(int type, const char* input, const char* factor, char* output, size_t count) {
  withType(type, [&]<typename T, typename Wide>(T*, Wide*) {
    const Wide by = *reinterpret_cast<const T*>(factor);
    for (size_t i = 0; i < count; ++i) {
      reinterpret_cast<T*>(output)[i] = Wide(reinterpret_cast<const T*>(input)[i]) * by;
    }
  });
}

}  // namespace virtual_gpu
