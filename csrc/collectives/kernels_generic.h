#pragma once

// The kernels, written once with the compiler's vector types and compiled once per instruction set.
// Everything here has internal linkage and calls no inline library code, so the linker cannot
// substitute, say, an AVX-512 copy of a function in the portable build.

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "collectives/kernels.h"

namespace multiworld::collectives {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#ifdef __AVX512BW__
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <typename T, size_t kBytes = kVectorBytes>
using Vector [[gnu::vector_size(kBytes)]] = T;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t, kVectorBytes / 2>;

// A format gives the vector types of its elements in memory (Stored) and in arithmetic (Value).
template <typename T>
struct Plain {
  using Element = T;
  using Stored = Vector<T>;
  using Value = Vector<T>;
  static Value widen(Stored stored) { return stored; }
  static Stored narrow(Value value) { return value; }
};

struct BFloat16 {
  using Element = uint16_t;
  using Stored = HalfWords;
  using Value = Floats;

  static Value widen(Stored stored) {
    return __builtin_bit_cast(Floats, __builtin_convertvector(stored, Words) << 16);
  }

  static Stored narrow(Value value) { return __builtin_convertvector(round(value) >> 16, Stored); }

  // Rounds to nearest even. The result is in the high half of each word.
  static Words round(Value value) {
    const auto bits = __builtin_bit_cast(Words, value);
    return bits + 0x7fff + (bits >> 16 & 1);
  }
};

struct Float16 {
  using Element = uint16_t;
  using Stored = HalfWords;
  using Value = Floats;

#ifdef __AVX512BW__
  static constexpr __mmask16 kAll = 0xffff;

  static Value widen(Stored stored) {
    return _mm512_maskz_cvtph_ps(kAll, __builtin_bit_cast(__m256i, stored));
  }

  static Stored narrow(Value value) {
    return __builtin_bit_cast(Stored,
                              _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__) && defined(__AVX2__)
  static Value widen(Stored stored) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, stored)); }

  static Stored narrow(Value value) {
    return __builtin_bit_cast(Stored, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kHalfBits = 0x3f000000;  // 0.5f, whose last place is worth 2^-24.

  static Value widen(Stored stored) {
    const auto bits = __builtin_convertvector(stored, Words);
    const Words magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + kRebias;
    const auto subnormal =
        __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude | kHalfBits) - 0.5F);
    const Words finite = magnitude < 0x0400 ? subnormal : normal;
    const Words any = magnitude >= 0x7c00 ? normal + kRebias : finite;
    return __builtin_bit_cast(Floats, any | (bits & 0x8000) << 16);
  }

  static Stored narrow(Value value) {
    const auto bits = __builtin_bit_cast(Words, value);
    const Words magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words subnormal =
        __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude) + 0.5F) - kHalfBits;
    const Words finite = magnitude < 0x38800000 ? subnormal : normal;
    const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words any = magnitude >= 0x47800000 ? special : finite;
    return __builtin_convertvector(any | (bits >> 16 & 0x8000), Stored);
  }
#endif
};

template <typename V>
constexpr bool kIsFloating = __is_same(V, Floats) || __is_same(V, Vector<double>);

// Replaces every NaN with one bit pattern. Which of two NaN operands survives depends on the
// instruction, and all ranks must get identical bits.
template <typename V>
V canonical(V value) {
  if constexpr (kIsFloating<V>) {
    return value == value ? value : V{} + __builtin_nanf("");  // NOLINT(misc-redundant-expression)
  } else {
    return value;
  }
}

// The product of complex numbers, whose real and imaginary parts alternate in the lanes.
struct ComplexProduct {
  template <typename V>
  static V apply(V a, V b) {
    V result;
    for (size_t re = 0, im = 1; re < sizeof(V) / sizeof(a[0]); re += 2, im += 2) {
      result[re] = a[re] * b[re] - a[im] * b[im];
      result[im] = a[re] * b[im] + a[im] * b[re];
    }
    return result;
  }
};

template <Reduction kReduction>
struct Lanewise {
  template <typename V>
  static V apply(V a, V b) {
    using enum Reduction;
    // NOLINTBEGIN(misc-redundant-expression): a != a finds NaN, which propagates as in torch.
    if constexpr (kReduction == kSum) return a + b;
    if constexpr (kReduction == kProduct) return a * b;
    if constexpr (kReduction == kMin) return ((a < b) | (a != a)) ? a : b;
    if constexpr (kReduction == kMax) return ((a > b) | (a != a)) ? a : b;
    if constexpr (kReduction == kAnd) return a & b;
    if constexpr (kReduction == kOr) return a | b;
    if constexpr (kReduction == kXor) return a ^ b;
    // NOLINTEND(misc-redundant-expression)
  }
};

// load() and store() move `lanes` elements. In the main loops, inlining makes that a constant.
template <typename Format>
[[gnu::always_inline]] inline auto load(const std::byte* from, size_t at, size_t lanes) {
  constexpr size_t kSize = sizeof(typename Format::Element);
  // A peer's data is in another core's cache, whose latency the hardware prefetcher does not hide.
  constexpr size_t kPrefetchDistance = 1024;
  __builtin_prefetch(from + at * kSize + kPrefetchDistance);
  typename Format::Stored stored{};
  __builtin_memcpy(&stored, from + at * kSize, lanes * kSize);
  return Format::widen(stored);
}

template <typename Format>
[[gnu::always_inline]] inline void store(std::byte* to, size_t at, size_t lanes,
                                         typename Format::Value value) {
  constexpr size_t kSize = sizeof(typename Format::Element);
  const auto stored = Format::narrow(canonical(value));
  __builtin_memcpy(to + at * kSize, &stored, lanes * kSize);
}

template <typename Format>
[[gnu::always_inline]] inline void forEachVector(size_t count, const auto& body) {
  constexpr size_t kLanes = sizeof(typename Format::Stored) / sizeof(typename Format::Element);
  size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, kLanes);
  if (at < count) body(at, count - at);
}

// Applies an operation to bfloat16s twice as fast as widen() and narrow(). A word holds two
// elements, which a shift and a mask turn into floats without moving them between lanes.
[[gnu::always_inline]] inline Vector<uint16_t> applyToPairs(Vector<uint16_t> a, Vector<uint16_t> b,
                                                            const auto& apply) {
  constexpr uint32_t kHigh = 0xffff0000;
  const auto half = [&](Words left, Words right) {
    return BFloat16::round(
        canonical(apply(__builtin_bit_cast(Floats, left), __builtin_bit_cast(Floats, right))));
  };
  const auto left = __builtin_bit_cast(Words, a);
  const auto right = __builtin_bit_cast(Words, b);
  return __builtin_bit_cast(Vector<uint16_t>, half(left << 16, right << 16) >> 16 |
                                                  (half(left & kHigh, right & kHigh) & kHigh));
}

template <typename Op, typename Out, typename A, typename B, size_t kParts = 1>
[[gnu::flatten]] void combine(std::byte* out, const std::byte* a, const std::byte* b, size_t count,
                              int divisor) {
  const auto run = [=](const auto& finish) {
    const auto apply = [=](auto left, auto right) { return finish(Op::apply(left, right)); };
    if constexpr (__is_same(Out, BFloat16) && __is_same(A, Out) && __is_same(B, Out)) {
      using Raw = Plain<uint16_t>;
      forEachVector<Raw>(count, [=](size_t at, size_t lanes) {
        store<Raw>(out, at, lanes,
                   applyToPairs(load<Raw>(a, at, lanes), load<Raw>(b, at, lanes), apply));
      });
    } else {
      forEachVector<Out>(count * kParts, [=](size_t at, size_t lanes) {
        store<Out>(out, at, lanes, apply(load<A>(a, at, lanes), load<B>(b, at, lanes)));
      });
    }
  };
  if constexpr (kIsFloating<typename Out::Value>) {
    if (divisor > 1) return run([by = static_cast<float>(divisor)](auto sum) { return sum / by; });
  }
  run([](auto value) { return value; });
}

template <typename Out, typename In>
[[gnu::flatten]] void convert(std::byte* out, const std::byte* in, size_t count) {
  forEachVector<Out>(
      count, [=](size_t at, size_t lanes) { store<Out>(out, at, lanes, load<In>(in, at, lanes)); });
}

// Kernels whose partial results stay in the elements' own format. An element has kParts lanes.
template <typename Op, typename Format, size_t kParts = 1>
Kernels exact() {
  constexpr Combine kAll = combine<Op, Format, Format, Format, kParts>;
  constexpr uint8_t kSize = kParts * sizeof(typename Format::Element);
  return {kSize, kSize, {{kAll, kAll}, {kAll, kAll}}, nullptr, nullptr};
}

// Kernels for an operation that rounds. For 16-bit floats, partial results are float32.
template <typename Op, typename Format>
Kernels rounded() {
  if constexpr (sizeof(typename Format::Element) > 2) {
    return exact<Op, Format>();
  } else {
    using Wide = Plain<float>;
    return {2,
            4,
            {{combine<Op, Format, Format, Format>, combine<Op, Format, Wide, Format>},
             {combine<Op, Wide, Format, Format>, combine<Op, Wide, Wide, Format>}},
            convert<Wide, Format>,
            convert<Format, Wide>};
  }
}

constexpr Kernels kUnsupported{};

template <typename Format>
Kernels floating(Reduction reduction) {
  using enum Reduction;
  switch (reduction) {
    case kSum:
    case kAvg: return rounded<Lanewise<kSum>, Format>();
    case kProduct: return rounded<Lanewise<kProduct>, Format>();
    case kMin: return exact<Lanewise<kMin>, Format>();
    case kMax: return exact<Lanewise<kMax>, Format>();
    default: return kUnsupported;
  }
}

template <typename T>
Kernels complex(Reduction reduction) {
  using enum Reduction;
  if (reduction == kProduct) return exact<ComplexProduct, Plain<T>, 2>();
  return reduction == kSum || reduction == kAvg ? floating<Plain<T>>(reduction) : kUnsupported;
}

// The sum of 64-bit integers wraps, and the division rounds towards zero, as in NCCL.
template <typename T>
[[gnu::flatten]] void averageIntegers(std::byte* out, const std::byte* a, const std::byte* b,
                                      size_t count, int divisor) {
  using Bits = Plain<uint64_t>;
  combine<Lanewise<Reduction::kSum>, Bits, Bits, Bits>(out, a, b, count, 1);
  if (divisor <= 1) return;
  forEachVector<Plain<T>>(count, [=](size_t at, size_t lanes) {
    store<Plain<T>>(out, at, lanes, load<Plain<T>>(out, at, lanes) / static_cast<T>(divisor));
  });
}

// Narrower integers have no such kernels. Callers widen them, so that their sum cannot overflow.
template <typename T>
Kernels integralAverage() {
  if constexpr (sizeof(T) == sizeof(uint64_t)) {
    constexpr Combine kAll = averageIntegers<T>;
    return {sizeof(T), sizeof(T), {{kAll, kAll}, {kAll, kAll}}, nullptr, nullptr};
  } else {
    return kUnsupported;
  }
}

// Arithmetic is done in `Bits`, the unsigned counterpart of T, where overflow wraps as in torch.
template <typename T, typename Bits = T>
Kernels integral(Reduction reduction) {
  using enum Reduction;
  switch (reduction) {
    case kSum: return exact<Lanewise<kSum>, Plain<Bits>>();
    case kAvg: return integralAverage<T>();
    case kProduct: return exact<Lanewise<kProduct>, Plain<Bits>>();
    case kMin: return exact<Lanewise<kMin>, Plain<T>>();
    case kMax: return exact<Lanewise<kMax>, Plain<T>>();
    case kAnd: return exact<Lanewise<kAnd>, Plain<Bits>>();
    case kOr: return exact<Lanewise<kOr>, Plain<Bits>>();
    case kXor: return exact<Lanewise<kXor>, Plain<Bits>>();
    default: return kUnsupported;
  }
}

inline Kernels select(DType dtype, Reduction reduction) {
  switch (dtype) {
    case DType::kBool:
      return integral<uint8_t>(reduction == Reduction::kSum ? Reduction::kOr : reduction);
    case DType::kInt8: return integral<int8_t, uint8_t>(reduction);
    case DType::kInt16: return integral<int16_t, uint16_t>(reduction);
    case DType::kInt32: return integral<int32_t, uint32_t>(reduction);
    case DType::kInt64: return integral<int64_t, uint64_t>(reduction);
    case DType::kUInt8: return integral<uint8_t>(reduction);
    case DType::kUInt16: return integral<uint16_t>(reduction);
    case DType::kUInt32: return integral<uint32_t>(reduction);
    case DType::kUInt64: return integral<uint64_t>(reduction);
    case DType::kFloat16: return floating<Float16>(reduction);
    case DType::kBFloat16: return floating<BFloat16>(reduction);
    case DType::kFloat32: return floating<Plain<float>>(reduction);
    case DType::kFloat64: return floating<Plain<double>>(reduction);
    case DType::kComplex64: return complex<float>(reduction);
    case DType::kComplex128: return complex<double>(reduction);
    default: return kUnsupported;
  }
}

}  // namespace
}  // namespace multiworld::collectives
