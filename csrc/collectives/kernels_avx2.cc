// Compiled with -mavx2 -mf16c, and called only where the processor has them.

#ifdef __x86_64__

#include "collectives/kernels_generic.h"

namespace multiworld::collectives {

Kernels avx2Kernels(DType dtype, Reduction reduction) {
  return select(dtype, reduction);
}

}  // namespace multiworld::collectives

#endif
