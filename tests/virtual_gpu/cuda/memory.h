#pragma once

#include "cuda/stream.h"

namespace virtual_gpu {

// Reports a kernel that touches memory out of its device's reach. The caller holds `state`.
Error checkAddresses(const Stream& stream, const Work& work);

}  // namespace virtual_gpu
