#include "torch/process_group.h"

namespace multiworld {

ProcessGroupMultiWorld::WorkPtr ProcessGroupMultiWorld::allreduce_sparse(
    Tensors& /*tensors*/, const c10d::AllreduceOptions& /*opts*/) {
  throw TypeError("all_reduce needs dense tensors");
}

}  // namespace multiworld
