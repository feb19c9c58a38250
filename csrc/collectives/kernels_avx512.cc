// Compiled with -mavx512bw -mavx512dq, and called only where the processor has them. Only the
// 16-bit floats benefit: the other kernels are bound by memory bandwidth.

#ifdef __x86_64__

#include "collectives/kernels_generic.h"

namespace multiworld::collectives {

Kernels avx512Kernels(DType dtype, Reduction reduction) {
  if (dtype == DType::kFloat16) return floating<Float16>(reduction);
  if (dtype == DType::kBFloat16) return floating<BFloat16>(reduction);
  return avx2Kernels(dtype, reduction);
}

}  // namespace multiworld::collectives

#endif
