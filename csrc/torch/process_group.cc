#include "torch/process_group.h"

#include "torch/arguments.h"

namespace multiworld {
namespace {

using arguments::flattened;
using arguments::only;
using arguments::requireSameLength;
using c10d::OpType;
using Group = ProcessGroupMultiWorld;
using WorkPtr = Group::WorkPtr;

NcclBatch batchOf(c10::SmallVectorImpl<Request>& requests) {
  NcclBatch batch;
  for (auto& [call, staging, flat, factor] : requests) {
    batch.entries.emplace_back(nccl::Collective{std::move(call), flat, factor});
    batch.stagings.push_back(std::move(staging));
  }
  return batch;
}

}  // namespace

Group::ProcessGroupMultiWorld(std::shared_ptr<World> world, GpuOptions options)
    : c10d::Backend(world->epoch()->rank(), world->epoch()->size()),
      world_(std::move(world)),
      dispatcher_(*this, *world_, std::move(options)) {
  init();
}

WorkPtr Group::run(OpType type, const char* title, const auto& opts,
                   c10::ArrayRef<at::Tensor> inputs, Tensors outputs, size_t count,
                   const auto& build) try {
  const Route route = dispatcher_.route(inputs, outputs);
  const std::shared_ptr<Epoch> epoch = world_->epoch();
  const RequestBuilder builder({epoch->rank(), epoch->size()}, route);
  c10::SmallVector<Request, 1> requests;
  sequencer_.forgetFinished();
  for (size_t i = 0; i < count; ++i) requests.push_back(build(builder, i));

  const Duration timeout =
      opts.timeout.count() > 0 ? fromMilliseconds(opts.timeout) : world_->timeout();
  if (route == Route::kNccl) {
    return dispatcher_.issue(epoch, {type, title, inputs, outputs, !opts.asyncOp},
                             batchOf(requests), timeout);
  }
  HostWork::Jobs jobs;
  for (Request& request : requests) {
    jobs.push_back(sequencer_.start(epoch, std::move(request), timeout));
  }
  return dispatcher_.issued(c10::make_intrusive<HostWork>(epoch->rank(), type, title, inputs,
                                                          std::move(jobs), std::move(outputs)));
} catch (...) {
  dispatcher_.dropBatch();
  throw;
}

WorkPtr Group::post(OpType type, const char* title, Tensors& tensors, std::optional<int> peer,
                    int tag) try {
  const Route route = dispatcher_.route(tensors, {});
  const std::shared_ptr<Epoch> epoch = world_->epoch();
  const bool outgoing = type == OpType::SEND;
  const at::Tensor& tensor = only(tensors);
  arguments::requireFreeTag(tag);
  if (route == Route::kNccl && !peer) {
    throw std::invalid_argument(
        "NCCL cannot receive from any source: name one, or use transport=\"host\"");
  }
  const int rank = peer ? checkedRank(*peer, epoch->size(), outgoing ? "destination" : "source")
                        : transport::kAnySource;
  Staging staging(route);
  const Bytes buffer = outgoing ? staging.input(tensor) : staging.output(tensor);
  if (route == Route::kNccl) {
    return dispatcher_.issue(
        epoch, {type, title, tensors, tensors},
        {{nccl::Transfer{outgoing, rank, tag, dtypeOf(tensor), buffer}}, {std::move(staging)}},
        world_->timeout());
  }
  auto message = std::make_shared<transport::Message>(outgoing, rank, tag, dtypeOf(tensor), buffer);
  epoch->host().post(message, world_->timeout());
  return dispatcher_.issued(c10::make_intrusive<HostWork>(
      epoch->rank(), type, title, tensors,
      HostWork::Jobs{std::make_shared<Job>(epoch, std::move(message), std::move(staging))},
      tensors));
} catch (...) {
  dispatcher_.dropBatch();
  throw;
}

void Group::eagerConnectSingleDevice(at::Device device) {
  if (!device.is_cuda()) return;
  dispatcher_.bind(device.index());
  dispatcher_.connect(true);
}

WorkPtr Group::send(Tensors& tensors, int destination, int tag) {
  return post(OpType::SEND, "multiworld:send", tensors, destination, tag);
}

WorkPtr Group::recv(Tensors& tensors, int source, int tag) {
  return post(OpType::RECV, "multiworld:recv", tensors, source, tag);
}

WorkPtr Group::recvAnysource(Tensors& tensors, int tag) {
  return post(OpType::RECVANYSOURCE, "multiworld:recvAnySource", tensors, std::nullopt, tag);
}

// It runs on the host. As with torch's NCCL backend, no rank passes a synchronous one before every
// rank's earlier collectives and current stream are done.
WorkPtr Group::barrier(const c10d::BarrierOptions& opts) {
  if (!opts.asyncOp) dispatcher_.drainGpu();
  return run(OpType::BARRIER, "multiworld:barrier", opts, {}, {}, 1,
             [](auto& /*build*/, size_t) { return RequestBuilder::barrier(); });
}

WorkPtr Group::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return run(OpType::BROADCAST, "multiworld:broadcast", opts, tensors, tensors, 1,
             [&](auto& build, size_t) { return build.broadcast(only(tensors), opts.rootRank); });
}

WorkPtr Group::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (only(tensors).is_sparse()) return allreduce_sparse(tensors, opts);
  return run(OpType::ALLREDUCE, "multiworld:all_reduce", opts, tensors, tensors, 1,
             [&](auto& build, size_t) { return build.allReduce(only(tensors), opts.reduceOp); });
}

WorkPtr Group::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  return run(OpType::ALLREDUCE_COALESCED, "multiworld:all_reduce", opts, tensors, tensors,
             tensors.size(),
             [&](auto& build, size_t i) { return build.allReduce(tensors[i], opts.reduceOp); });
}

WorkPtr Group::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return run(OpType::REDUCE, "multiworld:reduce", opts, tensors, tensors, 1,
             [&](auto& build, size_t) {
               return build.reduce(only(tensors), opts.reduceOp, opts.rootRank);
             });
}

WorkPtr Group::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  const Tensors all = flattened(outputs);
  return run(OpType::GATHER, "multiworld:gather", opts, inputs, all, 1,
             [&](auto& build, size_t) { return build.gather(all, only(inputs), opts.rootRank); });
}

WorkPtr Group::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  const Tensors all = flattened(inputs);
  return run(OpType::SCATTER, "multiworld:scatter", opts, all, outputs, 1,
             [&](auto& build, size_t) { return build.scatter(only(outputs), all, opts.rootRank); });
}

WorkPtr Group::allgather(TensorLists& outputs, Tensors& inputs,
                         const c10d::AllgatherOptions& opts) {
  return run(OpType::ALLGATHER, "multiworld:all_gather", opts, inputs, only(outputs), 1,
             [&](auto& build, size_t) { return build.allGather(outputs[0], only(inputs)); });
}

// Here `outputs` is by rank, and then by input.
WorkPtr Group::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& opts) {
  for (const Tensors& list : outputs) requireSameLength(list.size(), inputs.size());
  return run(OpType::ALLGATHER_COALESCED, "multiworld:all_gather", opts, inputs, flattened(outputs),
             inputs.size(), [&](auto& build, size_t i) {
               Tensors byRank;
               for (const Tensors& list : outputs) byRank.push_back(list[i]);
               return build.allGather(byRank, inputs[i]);
             });
}

WorkPtr Group::_allgather_base(at::Tensor& output, at::Tensor& input,
                               const c10d::AllgatherOptions& opts) {
  return run(OpType::_ALLGATHER_BASE, "multiworld:all_gather", opts, input, {output}, 1,
             [&](auto& build, size_t) { return build.allGatherFlat(output, input); });
}

WorkPtr Group::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::AllgatherOptions& opts) {
  requireSameLength(outputs.size(), inputs.size());
  return run(OpType::COALESCED, "multiworld:all_gather", opts, inputs, outputs, inputs.size(),
             [&](auto& build, size_t i) { return build.allGatherFlat(outputs[i], inputs[i]); });
}

WorkPtr Group::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                              const c10d::ReduceScatterOptions& opts) {
  return run(OpType::REDUCE_SCATTER, "multiworld:reduce_scatter", opts, only(inputs), outputs, 1,
             [&](auto& build, size_t) {
               return build.reduceScatter(only(outputs), inputs[0], opts.reduceOp);
             });
}

WorkPtr Group::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                    const c10d::ReduceScatterOptions& opts) {
  return run(
      OpType::_REDUCE_SCATTER_BASE, "multiworld:reduce_scatter", opts, input, {output}, 1,
      [&](auto& build, size_t) { return build.reduceScatterFlat(output, input, opts.reduceOp); });
}

WorkPtr Group::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::ReduceScatterOptions& opts) {
  requireSameLength(outputs.size(), inputs.size());
  return run(OpType::COALESCED, "multiworld:reduce_scatter", opts, inputs, outputs, inputs.size(),
             [&](auto& build, size_t i) {
               return build.reduceScatterFlat(outputs[i], inputs[i], opts.reduceOp);
             });
}

WorkPtr Group::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return run(OpType::ALLTOALL, "multiworld:all_to_all", opts, inputs, outputs, 1,
             [&](auto& build, size_t) { return build.allToAll(outputs, inputs); });
}

WorkPtr Group::alltoall_base(at::Tensor& output, at::Tensor& input,
                             std::vector<int64_t>& outputSplits, std::vector<int64_t>& inputSplits,
                             const c10d::AllToAllOptions& opts) {
  return run(OpType::ALLTOALL_BASE, "multiworld:all_to_all", opts, input, {output}, 1,
             [&](auto& build, size_t) {
               return build.allToAllFlat(output, input, outputSplits, inputSplits);
             });
}

c10::intrusive_ptr<c10d::Backend::Options> Group::getBackendOptions() {
  return c10::make_intrusive<c10d::Backend::Options>(
      kName, std::chrono::duration_cast<std::chrono::milliseconds>(world_->timeout()));
}

uint64_t Group::getSequenceNumberForGroup() {
  return world_->epoch()->session().collectivesCalled();
}

void Group::setTimeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) throw std::invalid_argument("a timeout must be positive");
  world_->setTimeout(fromMilliseconds(timeout));
}

c10d::ErrorType Group::getError() {
  const auto error = world_->epoch()->breakage();
  if (!error) return c10d::ErrorType::SUCCESS;
  switch (error->failure.cause) {
    case Cause::kTimeout: return c10d::ErrorType::TIMEOUT;
    case Cause::kExited:
    case Cause::kSilent:
    case Cause::kLeft: return c10d::ErrorType::REMOTE_ERROR;
    default: return c10d::ErrorType::COMM_ERROR;
  }
}

// Torch forgets a group that it has aborted, so nothing could destroy the world later.
void Group::abort() {
  if (succeeded_) return;
  world_->abort("");
  world_->destroy();
}

void Group::shutdown() {
  if (succeeded_) return;
  world_->destroy();  // It does nothing in a forked child.
  if (world_->destroyed()) dispatcher_.reportUnnoticedFailure();
}

}  // namespace multiworld
