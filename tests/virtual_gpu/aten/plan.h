#pragma once

#include "aten/arguments.h"

namespace virtual_gpu {

// What a call makes. Its tensors have a layout and no memory.
struct Plan {
  std::vector<Layout> written;
  Stack results;
};

// Null if the outputs' shapes depend on the data, if the arguments are wrong, or if the kernel
// accepts only some values.
std::shared_ptr<const Plan> planFor(const c10::OperatorHandle& op, const Stack& arguments);

}  // namespace virtual_gpu
