#pragma once

// Translates a task's requests into NCCL calls.

#include <vector>

#include "nccl/members.h"
#include "nccl/task.h"

namespace multiworld::nccl {

// Whether NCCL can apply `reduction` to `dtype` without a conversion to another dtype.
bool canReduce(DType dtype, Reduction reduction);

// Throws std::invalid_argument for requests that NCCL would reject, because an error from NCCL
// leaves the communicator unusable.
void validate(const std::vector<Request>& requests, int rank);

// Makes the NCCL calls for `kernel`, inside a group that the caller has opened. Returns the first
// error.
Result enqueue(const Kernel& kernel, const Members& members, CommHandle comm, StreamHandle stream);

}  // namespace multiworld::nccl
