#pragma once

// From a task's entries to NCCL's functions.

#include <vector>

#include "nccl/members.h"
#include "nccl/task.h"

namespace multiworld::nccl {

// Whether NCCL can reduce `dtype` so, as it is.
bool canReduce(DType dtype, Reduction reduction);

// Throws std::invalid_argument for what NCCL would refuse: a refusal ruins a communicator.
void validate(const std::vector<Request>& entries, int rank);

// Makes the NCCL calls for `kernel`, inside a group that the caller has opened. Returns the first
// error.
Result enqueue(const Kernel& kernel, const Members& members, CommHandle comm, StreamHandle stream);

}  // namespace multiworld::nccl
