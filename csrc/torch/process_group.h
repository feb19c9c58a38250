#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "torch/dispatcher.h"
#include "torch/fixed_ranks.h"
#include "torch/requests.h"
#include "world/world.h"

namespace multiworld {

// The c10d backend of one world.
//
// Bad arguments throw at the call and leave the world healthy. A broken world never throws there:
// it returns a Work that has failed, which is what DDP's hooks can recover from.
class ProcessGroupMultiWorld final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  static constexpr const char* kName = "multiworld";

  ProcessGroupMultiWorld(std::shared_ptr<World> world, GpuOptions options);

  // Used only by withFixedRanks().
  ProcessGroupMultiWorld(c10::intrusive_ptr<ProcessGroupMultiWorld> owner, const Epoch& epoch);

  const std::shared_ptr<World>& world() const { return world_; }
  Dispatcher& dispatcher() { return dispatcher_; }

  // Another backend over the same links and streams, for data that is sharded by the ranks of
  // `epoch`. Its calls throw std::invalid_argument while the world has another size, or while a
  // member of that epoch has another rank.
  c10::intrusive_ptr<ProcessGroupMultiWorld> withFixedRanks(const Epoch& epoch);

  // A send or a receive for the library's own use, as by a Channel. It may use a reserved tag,
  // joins no batch, and fails if `epoch` is over, since `peer` may be another member in a later
  // one.
  WorkPtr transfer(const std::shared_ptr<Epoch>& epoch, bool outgoing, int peer, int tag,
                   const at::Tensor& tensor);

  // Whether torch's dispatcher would pass an all_reduce of `tensor` straight on to a backend, which
  // would reduce it in place. The answer depends on the calling thread's modes too.
  static bool isDirectlyReducible(const at::Tensor& tensor);

  // Starts the all_reduce of such a tensor. Returns null if it has already succeeded. The tensor's
  // storage must not change during the call, which does not wait for a late peer.
  WorkPtr allReduceDirectly(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);

  // allreduce(), as dist.all_reduce calls it.
  WorkPtr allReduceSynchronous(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override;

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;

  // Torch 2.14 renames these five, and forwards the new names to the old.
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                        std::vector<int64_t>& inputSplits,
                        const c10d::AllToAllOptions& opts) override;

  // Every barrier is monitored: one that times out names all the ranks that are late.
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool waitAllRanks) override;

  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<c10d::Backend::Options>& opts) override;

  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& opts,
                                          const int& rank, const int& size) override;

  // Torch connects a backend for `device_id=` only if it can split.
  bool supportsSplitting() const override { return true; }
  void eagerConnectSingleDevice(at::Device device) override;

  // Torch's own ways to change the members, in which the caller names them. shrink() returns a
  // new backend, which takes the world over from this one.
  bool supportsShrinking() const override { return !world_->epoch()->isFake(); }
  c10::intrusive_ptr<c10d::Backend> shrink(
      const std::vector<int64_t>& excluded, int flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& opts) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return supportsShrinking(); }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return world_->handle(); }
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

#ifdef C10D_BACKEND_HAS_HOOKS
  // The hooks are called once per broken epoch, on a callback thread.
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override;
  void unregisterAbortHook(int64_t id) override;
#endif

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { dispatcher_.startBatch(); }
  WorkPtr endCoalescing() override { return dispatcher_.endBatch(); }

  // Every epoch counts from 0, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override;

  void enableCollectivesTiming() override { dispatcher_.enableTiming(); }
  void setTimeout(std::chrono::milliseconds timeout) override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

 private:
  // Runs `count` collectives, each made by `build(builder, index)`. If one is invalid, none starts.
  WorkPtr run(c10d::OpType type, const char* title, const auto& opts,
              c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs, size_t count,
              const auto& build);
  WorkPtr post(c10d::OpType type, Tensors& tensors, std::optional<int> peer, int tag);
  WorkPtr postIn(const std::shared_ptr<Epoch>& epoch, c10d::OpType type, const at::Tensor& tensor,
                 std::optional<int> peer, int tag, Dispatcher::Batching batching);

  // The epoch for a call. Throws if the ranks are fixed and no longer hold in it.
  std::shared_ptr<Epoch> epoch();

  const std::shared_ptr<World> world_;
  std::optional<Dispatcher> ownDispatcher_;
  const c10::intrusive_ptr<ProcessGroupMultiWorld> owner_;  // Set if the dispatcher is not ours.
  Dispatcher& dispatcher_;
  const std::unique_ptr<FixedRanks> fixedRanks_;
  std::atomic<bool> succeeded_ = false;  // The backend that shrink() returned has the world now.

  struct AbortHooks;
  std::shared_ptr<AbortHooks> abortHooks_;  // Torch registers hooks from one thread, at set-up.
};

}  // namespace multiworld
