#pragma once

// Finds two pieces of work that touch the same bytes, one of them by writing, with nothing to order
// them. It judges at the launch, so the order in which the streams happen to run does not matter.

#include "cuda/stream.h"

namespace virtual_gpu {

// The caller holds `state`, and has counted `work` as the stream's latest.
void checkForRaces(Stream& stream, const Work& work);

void forgetAccesses(const void* data, size_t bytes);

}  // namespace virtual_gpu
