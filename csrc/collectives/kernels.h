#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace multiworld::collectives {

// out[i] = (a[i] op b[i]) / divisor, for `count` elements. `out` may be `a` or `b`; nothing needs
// to be aligned. Every NaN in the result has the same bit pattern.
using Combine = void (*)(std::byte* out, const std::byte* a, const std::byte* b, size_t count,
                         int divisor);
using Convert = void (*)(std::byte* out, const std::byte* in, size_t count);

// The kernels for one dtype and reduction.
//
// Sums and products of 16-bit floats are accumulated in float32, as torch does. A result is then
// rounded to 16 bits only once however many ranks there are, and an average cannot overflow before
// the division. Only for those does `partialSize` exceed `size`; both are in bytes per element.
struct Kernels {
  uint8_t size = 0;
  uint8_t partialSize = 0;
  Combine combine[2][2] = {};  // Indexed by [`out` is a partial result][`a` is one].
  Convert widen = nullptr;     // `widen` and `narrow` are null unless partial results are wider.
  Convert narrow = nullptr;
};

// The fastest kernels for this processor. `size` is 0 if the reduction is undefined for the dtype.
Kernels kernelsFor(DType dtype, Reduction reduction);

// The builds that kernelsFor() chooses from. Their results are bitwise identical.
Kernels portableKernels(DType dtype, Reduction reduction);
#ifdef __x86_64__
Kernels avx2Kernels(DType dtype, Reduction reduction);
Kernels avx512Kernels(DType dtype, Reduction reduction);
#endif

}  // namespace multiworld::collectives
