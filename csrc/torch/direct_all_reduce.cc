// The all_reduce behind World.all_reduce, which does not go through torch's dispatcher.

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "torch/process_group.h"
#include "torch/requests.h"

namespace multiworld {

bool ProcessGroupMultiWorld::isDirectlyReducible(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlainKeys{CPU, AutogradCPU, ADInplaceOrView, AutocastCPU};
  const auto isWithin = [](c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
    return (keys | allowed) == allowed;
  };
  // Dispatch modes, functorch's transforms and the JIT's tracer each add a key to the thread's set.
  return isWithin(tensor.key_set(), kPlainKeys) &&
         isWithin(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set) &&
         !at::hasCallbacks() && !tensor.requires_grad() && tensor.is_contiguous() &&
         dtypeOf(tensor) <= DType::kFloat64;
}

// The operation starts without a Job, since it is usually over before one could be made.
ProcessGroupMultiWorld::WorkPtr ProcessGroupMultiWorld::allReduceDirectly(
    const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  const std::shared_ptr<Epoch> epoch = this->epoch();
  const DType dtype = dtypeOf(tensor);
  const Reduction reduction = reductionOf(op);
  if (epoch->isFake() || !dispatcher_.mayStartWithoutJob() ||
      averagesNarrowIntegers(dtype, reduction)) {
    return allReduceSynchronous(tensor, op);
  }

  const Access access(tensor, /*written=*/true);
  OperationPtr operation = epoch->host().runSynchronous(
      {collectives::Kind::kAllReduce, dtype, reduction, -1, access.extent.memory},
      world_->timeout());
  if (operation->done() && !operation->error()) return {};

  Staging staging;
  staging.inPlace(tensor);
  return dispatcher_.adopt(epoch, {c10d::OpType::ALLREDUCE, nullptr, tensor, tensor},
                           std::move(staging), std::move(operation));
}

ProcessGroupMultiWorld::WorkPtr ProcessGroupMultiWorld::allReduceSynchronous(
    const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  Tensors tensors{tensor};
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  options.asyncOp = false;
  return allreduce(tensors, options);
}

}  // namespace multiworld
