#pragma once

// Finds collectives on two communicators that two ranks launch in different orders.

#include "nccl/fabric.h"

namespace virtual_gpu {

void trackOrder(const Fabric& fabric, int device);

// `number` counts the communicator's launches of collectives, from one.
void checkOrder(Fabric& fabric, int device, int rank, int size, uint64_t number);

}  // namespace virtual_gpu
