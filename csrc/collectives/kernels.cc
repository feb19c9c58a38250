#include "collectives/kernels.h"

#include "collectives/kernels_generic.h"

namespace multiworld::collectives {

Kernels portableKernels(DType dtype, Reduction reduction) {
  return select(dtype, reduction);
}

Kernels kernelsFor(DType dtype, Reduction reduction) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    return avx512Kernels(dtype, reduction);
  }
  // Every processor with AVX2 and FMA has F16C, which some compilers cannot test for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2Kernels(dtype, reduction);
  }
#endif
  return portableKernels(dtype, reduction);
}

}  // namespace multiworld::collectives
