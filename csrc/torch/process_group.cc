#include "torch/process_group.h"

#include <map>

#include "torch/arguments.h"

namespace multiworld {
namespace {

using arguments::flattened;
using arguments::only;
using arguments::requireSameLength;
using c10d::OpType;
using Group = ProcessGroupMultiWorld;
using WorkPtr = Group::WorkPtr;

// Marks each tensor that appears again later in the list, as the gradients of tied weights do.
std::vector<bool> findRepeated(const Group::Tensors& tensors) {
  std::vector<bool> repeated(tensors.size());
  std::map<const void*, size_t> lastAt;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.has_storage() || tensor.is_nested() || tensor.numel() == 0) continue;
    const auto [entry, isFirst] = lastAt.try_emplace(tensor.data_ptr(), i);
    const size_t previous = std::exchange(entry->second, i);
    const at::Tensor& other = tensors[previous];
    repeated[previous] = !isFirst && other.dtype() == tensor.dtype() &&
                         other.sizes() == tensor.sizes() && other.strides() == tensor.strides() &&
                         other.is_conj() == tensor.is_conj() && other.is_neg() == tensor.is_neg();
  }
  return repeated;
}

const char* titleOf(OpType transfer) {
  if (transfer == OpType::SEND) return "multiworld:send";
  return transfer == OpType::RECV ? "multiworld:recv" : "multiworld:recvAnySource";
}

}  // namespace

Group::ProcessGroupMultiWorld(std::shared_ptr<World> world, GpuOptions options)
    : c10d::Backend(world->epoch()->rank(), world->epoch()->size()),
      world_(std::move(world)),
      dispatcher_(ownDispatcher_.emplace(*this, *world_, std::move(options))) {
  init();
}

Group::ProcessGroupMultiWorld(c10::intrusive_ptr<Group> owner, const Epoch& epoch)
    : c10d::Backend(epoch.rank(), epoch.size()),
      world_(owner->world_),
      owner_(std::move(owner)),
      dispatcher_(owner_->dispatcher_),
      fixedRanks_(std::make_unique<FixedRanks>(world_->name(), epoch.view())) {
  init();
}

c10::intrusive_ptr<Group> Group::withFixedRanks(const Epoch& epoch) {
  return c10::make_intrusive<Group>(c10::intrusive_ptr<Group>::reclaim_copy(this), epoch);
}

std::shared_ptr<Epoch> Group::epoch() {
  hooks.onCall();
  if (succeeded_) {
    throw std::invalid_argument(
        "this group has been shrunk: use the one that shrink_group returned");
  }
  std::shared_ptr<Epoch> epoch = dispatcher_.epoch();
  if (fixedRanks_) fixedRanks_->require(epoch->view());
  return epoch;
}

WorkPtr Group::run(OpType type, const char* title, const auto& opts,
                   c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs,
                   size_t count, const auto& build) try {
  const Route route = dispatcher_.gpu().route(inputs, outputs);
  const std::shared_ptr<Epoch> epoch = this->epoch();
  const RequestBuilder builder({epoch->rank(), epoch->size()}, route);
  c10::SmallVector<StagedRequest, 1> requests;
  dispatcher_.sequencer().forgetFinished();
  for (size_t i = 0; i < count; ++i) requests.push_back(build(builder, i));

  const Duration timeout =
      opts.timeout.count() > 0 ? fromMilliseconds(opts.timeout) : world_->timeout();
  return dispatcher_.issue(epoch, {type, title, inputs, outputs, !opts.asyncOp}, route, requests,
                           timeout);
} catch (...) {
  dispatcher_.dropBatch();
  throw;
}

WorkPtr Group::post(OpType type, Tensors& tensors, std::optional<int> peer, int tag) try {
  arguments::requireFreeTag(tag);
  return postIn(epoch(), type, only(tensors), peer, tag, Dispatcher::Batching::kJoin);
} catch (...) {
  dispatcher_.dropBatch();
  throw;
}

WorkPtr Group::transfer(const std::shared_ptr<Epoch>& epoch, bool outgoing, int peer, int tag,
                        const at::Tensor& tensor) {
  world_->epoch();  // Throws in a forked child.
  return postIn(epoch, outgoing ? OpType::SEND : OpType::RECV, tensor, peer, tag,
                Dispatcher::Batching::kBypass);
}

WorkPtr Group::postIn(const std::shared_ptr<Epoch>& epoch, OpType type, const at::Tensor& tensor,
                      std::optional<int> peer, int tag, Dispatcher::Batching batching) {
  const Route route = dispatcher_.gpu().route(tensor, {});
  StagedRequest request = RequestBuilder({epoch->rank(), epoch->size()}, route)
                              .transfer(type == OpType::SEND, tensor, peer, tag);
  return dispatcher_.issue(epoch, {type, titleOf(type), tensor, tensor}, route, {&request, 1},
                           world_->timeout(), batching);
}

void Group::eagerConnectSingleDevice(at::Device device) {
  if (!device.is_cuda()) return;
  dispatcher_.gpu().bind(device.index());
  dispatcher_.gpu().connect(true);
}

WorkPtr Group::send(Tensors& tensors, int destination, int tag) {
  return post(OpType::SEND, tensors, destination, tag);
}

WorkPtr Group::recv(Tensors& tensors, int source, int tag) {
  return post(OpType::RECV, tensors, source, tag);
}

WorkPtr Group::recvAnysource(Tensors& tensors, int tag) {
  return post(OpType::RECVANYSOURCE, tensors, std::nullopt, tag);
}

// A barrier runs on the host. As in torch's NCCL backend, no rank passes a synchronous barrier
// until every rank's earlier collectives and current stream have finished.
WorkPtr Group::barrier(const c10d::BarrierOptions& opts) {
  if (!opts.asyncOp) dispatcher_.drainGpu();
  return run(OpType::BARRIER, "multiworld:barrier", opts, {}, {}, 1,
             [](auto& /*build*/, size_t) { return RequestBuilder::barrier(); });
}

WorkPtr Group::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return run(OpType::BROADCAST, "multiworld:broadcast", opts, tensors, tensors, 1,
             [&](auto& build, size_t) {
               const at::Tensor& sent = arguments::rootTensor(tensors, opts.rootTensor);
               return tensors.size() == 1 ? build.broadcast(sent, opts.rootRank)
                                          : build.broadcastToMany(tensors, sent, opts.rootRank);
             });
}

WorkPtr Group::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, opts);
  return run(OpType::ALLREDUCE, "multiworld:all_reduce", opts, tensors, tensors, 1,
             [&](auto& build, size_t) {
               return tensors.size() > 1 ? build.allReduceMany(tensors, opts.reduceOp)
                                         : build.allReduce(only(tensors), opts.reduceOp);
             });
}

// A tensor that is listed twice is reduced in place only the last time. The earlier time still
// takes a collective, since other ranks may have listed different tensors.
WorkPtr Group::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  const std::vector<bool> repeated = findRepeated(tensors);
  return run(OpType::ALLREDUCE_COALESCED, "multiworld:all_reduce", opts, tensors, tensors,
             tensors.size(), [&](auto& build, size_t i) {
               return repeated[i] ? build.allReduceDiscarded(tensors[i], opts.reduceOp)
                                  : build.allReduce(tensors[i], opts.reduceOp);
             });
}

WorkPtr Group::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return run(OpType::REDUCE, "multiworld:reduce", opts, tensors, tensors, 1,
             [&](auto& build, size_t) {
               return build.reduce(arguments::rootTensor(only(tensors), opts.rootTensor),
                                   opts.reduceOp, opts.rootRank);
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
  return run(OpType::ALLGATHER, "multiworld:all_gather", opts, inputs, flattened(outputs), 1,
             [&](auto& build, size_t) {
               return inputs.size() > 1 ? build.allGatherMany(outputs, inputs)
                                        : build.allGather(only(outputs), only(inputs));
             });
}

// Unlike in allgather(), `outputs` is indexed by rank first, and then by input.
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
  return run(OpType::_ALLGATHER_BASE, "multiworld:all_gather", opts, input, output, 1,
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
      OpType::_REDUCE_SCATTER_BASE, "multiworld:reduce_scatter", opts, input, output, 1,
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
  return run(OpType::ALLTOALL_BASE, "multiworld:all_to_all", opts, input, output, 1,
             [&](auto& build, size_t) {
               return build.allToAllFlat(output, input, outputSplits, inputSplits);
             });
}

c10::intrusive_ptr<c10d::Backend> Group::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  const std::shared_ptr<Epoch> epoch = this->epoch();
  for (const int rank : ranks) checkedRank(rank, epoch->size(), "member of a split");
  if (std::ranges::count(ranks, epoch->rank()) == 0) return nullptr;
  return hooks.split(*world_, store, ranks, opts);
}

c10::intrusive_ptr<c10d::Backend> Group::merge(
    const c10::intrusive_ptr<c10d::Store>& store,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts, const int& rank, const int& size) {
  return hooks.merge(*world_, store, rank, size, *opts);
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
  const auto error = world_->epoch()->revokeError();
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
  if (owner_) return owner_->abort();
  if (succeeded_) return;
  world_->abort("");
  world_->destroy();
}

void Group::shutdown() {
  if (owner_) return owner_->shutdown();
  if (succeeded_) return;
  world_->destroy();  // It does nothing in a forked child.
  if (world_->destroyed()) dispatcher_.gpu().reportUnnoticedFailure();
}

}  // namespace multiworld
