#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace multiworld::collectives {

// out[i] = (a[i] op b[i]) / divisor, for `count` elements. `out` may be `a` or `b`; nothing needs
// to be aligned. Every NaN comes out as the same bits.
using Combine = void (*)(std::byte* out, const std::byte* a, const std::byte* b, size_t count,
                         int divisor);
using Convert = void (*)(std::byte* out, const std::byte* in, size_t count);

// The kernels for one dtype and reduction.
//
// Sums and products of 16-bit floats are carried in float32 and rounded once, as torch does, so a
// result does not depend on how many ranks there are and an average cannot overflow on its way.
// `partialSize` then exceeds `size`; for everything else the two are equal.
struct Kernels {
  uint8_t size = 0;
  uint8_t partialSize = 0;
  Combine combine[2][2] = {};  // By whether `out`, and whether `a`, is a partial result.
  Convert widen = nullptr;     // These two exist only where partial results are wider.
  Convert narrow = nullptr;
};

// The fastest that this processor runs. `size` is 0 where the reduction has no meaning.
Kernels kernelsFor(DType dtype, Reduction reduction);

// The builds that kernelsFor chooses from. They give the same bits.
Kernels portableKernels(DType dtype, Reduction reduction);
#ifdef __x86_64__
Kernels avx2Kernels(DType dtype, Reduction reduction);
Kernels avx512Kernels(DType dtype, Reduction reduction);
#endif

}  // namespace multiworld::collectives
