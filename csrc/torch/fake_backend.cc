#include "torch/fake_backend.h"

#include <c10/core/InferenceMode.h>

#include "torch/arguments.h"
#include "torch/done_work.h"
#include "torch/fake_values.h"
#include "torch/hooks.h"
#include "torch/requests.h"
#include "torch/split.h"

namespace multiworld {

FakeBackend::FakeBackend(std::shared_ptr<World> world)
    : c10d::Backend(world->epoch()->rank(), world->epoch()->size()), world_(std::move(world)) {
  init();
}

FakeBackend::WorkPtr FakeBackend::play(c10d::OpType type, const char* title, Tensors outputs,
                                       const auto& fill, std::optional<int> source) {
  const std::shared_ptr<Epoch> epoch = world_->epoch();
  {
    // A real backend writes behind autograd's back too, and FSDP relies on that.
    const c10::InferenceMode noAutograd;
    const c10::impl::ExcludeDispatchKeyGuard noVersions(c10::DispatchKey::ADInplaceOrView);
    fill(RequestBuilder({epoch->rank(), epoch->size()}), epoch->rank(), epoch->size());
  }
  return c10::make_intrusive<DoneWork>(epoch->rank(), type, title, std::move(outputs),
                                       endingOf(*epoch), source);
}

FakeBackend::WorkPtr FakeBackend::send(Tensors& tensors, int destination, int tag) {
  arguments::requireFreeTag(tag);
  return play(c10d::OpType::SEND, "multiworld:send", tensors, [&](auto&&, int, int size) {
    checkedRank(destination, size, "destination");
    Staging().input(arguments::only(tensors));
  });
}

FakeBackend::WorkPtr FakeBackend::recv(Tensors& tensors, int source, int tag) {
  arguments::requireFreeTag(tag);
  const auto fill = [&](auto&&, int, int size) {
    checkedRank(source, size, "source");
    Staging().output(arguments::only(tensors));
    hooks.beforeFakeData();
    tensors[0].zero_();
  };
  return play(c10d::OpType::RECV, "multiworld:recv", tensors, fill, source);
}

FakeBackend::WorkPtr FakeBackend::recvAnysource(Tensors& tensors, int tag) {
  const std::shared_ptr<Epoch> epoch = world_->epoch();
  return recv(tensors, (epoch->rank() + 1) % epoch->size(), tag);
}

FakeBackend::WorkPtr FakeBackend::barrier(const c10d::BarrierOptions& /*opts*/) {
  return play(c10d::OpType::BARRIER, "multiworld:barrier", {}, [](auto&&, int, int) {});
}

void FakeBackend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*waitAllRanks*/) {
  barrier(opts)->wait();
}

FakeBackend::WorkPtr FakeBackend::endCoalescing() {
  return play(c10d::OpType::COALESCED, nullptr, {}, [](auto&&, int, int) {});
}

// The root's twin holds what this member holds. DDP needs that: it broadcasts its buckets' layout.
FakeBackend::WorkPtr FakeBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return play(c10d::OpType::BROADCAST, "multiworld:broadcast", tensors,
              [&](auto&& check, int rank, int) {
                check.broadcast(arguments::rootTensor(arguments::only(tensors), opts.rootTensor),
                                opts.rootRank);
                if (rank == opts.rootRank) return;
                hooks.beforeFakeData();
                fake::clearNan(tensors[0]);
              });
}

FakeBackend::WorkPtr FakeBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (arguments::only(tensors).is_sparse()) return allreduce_sparse(tensors, opts);
  return allreduce_coalesced(tensors, {opts});
}

FakeBackend::WorkPtr FakeBackend::allreduce_sparse(Tensors& tensors,
                                                   const c10d::AllreduceOptions& opts) {
  if (!arguments::only(tensors).is_sparse()) return allreduce(tensors, opts);
  if (opts.reduceOp.op_ != c10d::ReduceOp::SUM && opts.reduceOp.op_ != c10d::ReduceOp::AVG) {
    throw std::invalid_argument("sparse tensors can be reduced only with ReduceOp.SUM or AVG");
  }
  Tensors values{tensors[0]._values()};
  allreduce(values, opts);
  return play(c10d::OpType::_ALLREDUCE_SPARSE, nullptr, tensors, [](auto&&, int, int) {});
}

FakeBackend::WorkPtr FakeBackend::allreduce_coalesced(Tensors& tensors,
                                                      const c10d::AllreduceCoalescedOptions& opts) {
  return play(c10d::OpType::ALLREDUCE, "multiworld:all_reduce", tensors,
              [&](auto&& check, int, int size) {
                for (const at::Tensor& tensor : tensors) check.allReduce(tensor, opts.reduceOp);
                Tensors results;  // All are read before any is written, since they may overlap.
                for (const at::Tensor& tensor : tensors) {
                  results.push_back(fake::reduced(tensor, opts.reduceOp, size));
                }
                for (size_t i = 0; i < tensors.size(); ++i) tensors[i].copy_(results[i]);
              });
}

FakeBackend::WorkPtr FakeBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return play(c10d::OpType::REDUCE, "multiworld:reduce", tensors,
              [&](auto&& check, int rank, int size) {
                check.reduce(arguments::rootTensor(arguments::only(tensors), opts.rootTensor),
                             opts.reduceOp, opts.rootRank);
                if (rank != opts.rootRank) return;
                tensors[0].copy_(fake::reduced(tensors[0], opts.reduceOp, size));
              });
}

FakeBackend::WorkPtr FakeBackend::gather(TensorLists& outputs, Tensors& inputs,
                                         const c10d::GatherOptions& opts) {
  const Tensors all = arguments::flattened(outputs);
  return play(c10d::OpType::GATHER, "multiworld:gather", all, [&](auto&& check, int rank, int) {
    check.gather(all, arguments::only(inputs), opts.rootRank);
    if (rank == opts.rootRank) fake::deliverToAll(inputs[0], all);
  });
}

FakeBackend::WorkPtr FakeBackend::scatter(Tensors& outputs, TensorLists& inputs,
                                          const c10d::ScatterOptions& opts) {
  const Tensors all = arguments::flattened(inputs);
  return play(c10d::OpType::SCATTER, "multiworld:scatter", outputs,
              [&](auto&& check, int rank, int) {
                check.scatter(arguments::only(outputs), all, opts.rootRank);
                if (rank == opts.rootRank) return fake::deliverToAll(all[rank], outputs);
                hooks.beforeFakeData();
                outputs[0].zero_();
              });
}

FakeBackend::WorkPtr FakeBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                            const c10d::AllgatherOptions& /*opts*/) {
  return play(c10d::OpType::ALLGATHER, "multiworld:all_gather", arguments::only(outputs),
              [&](auto&& check, int, int) {
                check.allGather(outputs[0], arguments::only(inputs));
                fake::deliverToAll(inputs[0], outputs[0]);
              });
}

// Here `outputs` is by rank, and then by input.
FakeBackend::WorkPtr FakeBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& /*opts*/) {
  for (const Tensors& list : outputs) arguments::requireSameLength(list.size(), inputs.size());
  return play(c10d::OpType::ALLGATHER_COALESCED, "multiworld:all_gather",
              arguments::flattened(outputs), [&](auto&& check, int, int) {
                for (size_t i = 0; i < inputs.size(); ++i) {
                  Tensors byRank;
                  for (const Tensors& list : outputs) byRank.push_back(list[i]);
                  check.allGather(byRank, inputs[i]);
                  fake::deliverToAll(inputs[i], byRank);
                }
              });
}

FakeBackend::WorkPtr FakeBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                  const c10d::AllgatherOptions& opts) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, opts);
}

FakeBackend::WorkPtr FakeBackend::allgather_into_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& /*opts*/) {
  arguments::requireSameLength(outputs.size(), inputs.size());
  return play(c10d::OpType::_ALLGATHER_BASE, "multiworld:all_gather", outputs,
              [&](auto&& check, int, int) {
                for (size_t i = 0; i < inputs.size(); ++i) {
                  check.allGatherFlat(outputs[i], inputs[i]);
                  fake::repeat(inputs[i], outputs[i]);
                }
              });
}

FakeBackend::WorkPtr FakeBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return play(c10d::OpType::REDUCE_SCATTER, "multiworld:reduce_scatter", outputs,
              [&](auto&& check, int rank, int size) {
                check.reduceScatter(arguments::only(outputs), arguments::only(inputs),
                                    opts.reduceOp);
                fake::deliver(fake::reduced(inputs[0][rank], opts.reduceOp, size), outputs[0]);
              });
}

FakeBackend::WorkPtr FakeBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                       const c10d::ReduceScatterOptions& opts) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, opts);
}

FakeBackend::WorkPtr FakeBackend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& opts) {
  arguments::requireSameLength(outputs.size(), inputs.size());
  return play(c10d::OpType::_REDUCE_SCATTER_BASE, "multiworld:reduce_scatter", outputs,
              [&](auto&& check, int rank, int size) {
                for (size_t i = 0; i < inputs.size(); ++i) {
                  check.reduceScatterFlat(outputs[i], inputs[i], opts.reduceOp);
                  const at::Tensor own = inputs[i].reshape({size, outputs[i].numel()})[rank];
                  fake::deliver(fake::reduced(own, opts.reduceOp, size), outputs[i]);
                }
              });
}

// Every twin sends this member the block that this member keeps for itself.
FakeBackend::WorkPtr FakeBackend::alltoall(Tensors& outputs, Tensors& inputs,
                                           const c10d::AllToAllOptions& /*opts*/) {
  return play(c10d::OpType::ALLTOALL, "multiworld:all_to_all", outputs,
              [&](auto&& check, int rank, int) {
                check.allToAll(outputs, inputs);
                fake::deliverToAll(inputs[rank], outputs);
              });
}

FakeBackend::WorkPtr FakeBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                                std::vector<int64_t>& outputSplits,
                                                std::vector<int64_t>& inputSplits,
                                                const c10d::AllToAllOptions& /*opts*/) {
  return play(c10d::OpType::ALLTOALL_BASE, "multiworld:all_to_all", {output},
              [&](auto&& check, int rank, int size) {
                check.allToAllFlat(output, input, outputSplits, inputSplits);
                fake::deliverToAll(fake::blocksOf(input, inputSplits, size).at(rank),
                                   fake::blocksOf(output, outputSplits, size));
              });
}

c10::intrusive_ptr<c10d::Backend> FakeBackend::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  return splitWorld(world_, store, ranks, opts);
}

c10::intrusive_ptr<c10d::Backend::Options> FakeBackend::getBackendOptions() {
  return c10::make_intrusive<c10d::Backend::Options>(getBackendName());
}

c10d::ErrorType FakeBackend::getError() {
  return world_->epoch()->breakage() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

void FakeBackend::abort() {
  world_->abort("");
  world_->destroy();
}

void FakeBackend::shutdown() {
  world_->destroy();
}

}  // namespace multiworld
