#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "torch/gpu_options.h"
#include "torch/graph_guard.h"
#include "torch/nccl_work.h"
#include "torch/sequencer.h"
#include "torch/transfer_batch.h"
#include "torch/work.h"
#include "world/world.h"

namespace multiworld {

// What one backend keeps between calls: the device that it is bound to, which outlasts epochs, and
// the batches that threads have open. It picks each operation's engine. Any thread may use it.
class Dispatcher {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;

  Dispatcher(c10d::Backend& backend, World& world, GpuOptions options)
      : world_(world),
        options_(std::move(options)),
        timing_(options_.timing),
        tracer_(backend, *world.epoch(), options_.globalRanks) {}

  const GpuOptions& options() const { return options_; }
  void enableTiming() { timing_ = true; }
  Sequencer& sequencer() { return sequencer_; }

  // The epoch for a call. Throws BrokenWorldError if this thread opened its batch in an earlier
  // one, since the call's ranks may be of that epoch too.
  std::shared_ptr<Epoch> epoch();

  std::optional<int> device() const;

  // Throws std::invalid_argument if `device` does not exist, or another is bound already.
  void bind(int device);

  // Starts to form this epoch's communicator, if a device is bound and NCCL is to be used. With
  // `wait` it returns once that is over, and throws BrokenWorldError if the epoch has broken. A
  // member's leaving does not break it, since the communicator may never be needed.
  void connect(bool wait);

  // The first CUDA tensor binds its device. Throws std::invalid_argument.
  Route route(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs) {
    const auto isHost = [](const at::Tensor& tensor) { return tensor.is_cpu(); };
    const bool host = std::ranges::all_of(inputs, isHost) && std::ranges::all_of(outputs, isHost);
    return host ? Route::kHost : routeFromGpu(inputs, outputs);
  }

  // Whether a call becomes part of the batch that its thread has open.
  enum class Batching : uint8_t { kJoin, kBypass };

  // Notes work that the host engine has been given.
  WorkPtr issued(c10::intrusive_ptr<HostWork> work, Batching batching = Batching::kJoin);

  // Makes the transfers that wait in this thread's batch independent of a host collective that is
  // about to start. Throws std::invalid_argument.
  void separateBatchFrom(const Staging& collective);

  // Gives a message to the host engine. In a batch that happens when the batch ends, or when the
  // message is waited for.
  WorkPtr issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                transport::MessagePtr message, Staging staging, Batching batching);

  // Gives work to the NCCL engine. Inside a batch it only collects it. Like torch, it returns null
  // then, and for a synchronous call that needs no wait.
  WorkPtr issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call, NcclBatch batch,
                Duration timeout, Batching batching = Batching::kJoin);

  // A batch belongs to the calling thread. One in which a call has thrown must be dropped: torch
  // then never ends it, and it would swallow all later operations.
  void startBatch();
  WorkPtr endBatch();
  void dropBatch();

  // For the thread that has regrouped. Torch leaves a batch open if the program raises inside it,
  // so this drops the thread's batch. Should the program end it after all, that fails.
  void abandonBatch();

  // For a drop-in group that is being destroyed: throws BrokenWorldError if operations on CUDA
  // tensors have failed and the program has never been told.
  void reportUnnoticedFailure();

  // If NCCL is in use, waits on the host for its collectives and for the current stream, or until
  // the epoch ends.
  void drainGpu();

  // Waits on the host for all that has been issued. Throws BrokenWorldError if the epoch is broken,
  // and WaitTimeout.
  void synchronize(const Deadline& deadline);

 private:
  struct Batch {
    std::shared_ptr<Epoch> epoch;
    HostWork::Jobs jobs;
    std::shared_ptr<TransferBatch> transfers;
    NcclBatch deferred;
    Tensors outputs;
    std::exception_ptr abandoned;  // What ending it fails with. It then holds nothing else.
  };

  Route routeFromGpu(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs);
  std::shared_ptr<nccl::Engine> engineOf(Epoch& epoch);
  WorkPtr submit(const std::shared_ptr<Epoch>& epoch, const CallInfo& call, NcclBatch batch,
                 Duration timeout, nccl::Form form);
  void awaitCurrentStream(const Epoch& epoch, const Deadline& deadline);
  void awaitIssued(Epoch& epoch, const Deadline& deadline);
  void allowResizingOfFinished();
  void putBatch(Batch batch);
  Batch takeBatch();
  Batch* openBatch(Batching batching = Batching::kJoin);

  World& world_;
  const GpuOptions options_;
  std::atomic<bool> timing_;
  std::atomic<int> device_ = -1;
  Tracer tracer_;
  GraphGuard graphs_;
  Sequencer sequencer_;
  std::atomic<bool> hasBatches_ = false;  // Changed under the lock.

  std::mutex mutex_;  // Guards the rest. No tensor is released under it.
  std::map<std::thread::id, Batch> batches_;
  std::weak_ptr<nccl::Engine> lastEngine_;  // The watchdog holds it until its teardown is over.

  // Jobs that synchronize() must conclude, or whose tensors it must make resizable again.
  std::vector<std::weak_ptr<Job>> hostJobs_;
  std::vector<std::weak_ptr<NcclJob>> ncclJobs_;
};

}  // namespace multiworld
