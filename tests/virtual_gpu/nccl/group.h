#pragma once

// Each thread's open group. A call outside a group is a group of its own.

#include "nccl/communicator.h"

namespace virtual_gpu {

void startGroup();
Result endGroup();

// Checks a call and adds it to the group. Any failed call ruins a nonblocking communicator.
Result enqueue(const char* name, Call call, Communicator* communicator, void* stream);

// Runs `job` at the group's end: there if the communicator is blocking, or else on a thread.
Result defer(Communicator& communicator, std::function<Result()> job);

Result freeAtEndOfGroup(Communicator& communicator);

}  // namespace virtual_gpu
