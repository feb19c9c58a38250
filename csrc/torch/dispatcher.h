#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "torch/device_binding.h"
#include "torch/open_batches.h"
#include "torch/sequencer.h"
#include "torch/tracer.h"
#include "torch/work.h"

namespace multiworld {

// Gives a backend's checked requests to an engine as jobs, and returns their Work. It holds the
// state that lasts between calls. Any thread may use it.
class Dispatcher {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  Dispatcher(c10d::Backend& backend, World& world, GpuOptions options)
      : world_(world),
        gpu_(world, std::move(options)),
        timing_(gpu_.options().timing),
        tracer_(backend, *world.epoch(), gpu_.options().globalRanks) {}

  DeviceBinding& gpu() { return gpu_; }
  Sequencer& sequencer() { return sequencer_; }
  void enableTiming() { timing_ = true; }

  // The epoch for a call. Throws BrokenWorldError if this thread opened its batch in an earlier
  // epoch, because the call's ranks may be those of that epoch too.
  std::shared_ptr<Epoch> epoch();

  // Whether a call becomes part of the batch that its thread has open.
  enum class Batching : uint8_t { kJoin, kBypass };

  // Starts the requests of one call, and moves from them. In a batch, host transfers and all device
  // requests start when the batch ends. Like torch's NCCL backend, it returns null for device
  // requests in a batch, and for a synchronous call that needs no wait.
  WorkPtr issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call, Route route,
                std::span<StagedRequest> requests, Duration timeout,
                Batching batching = Batching::kJoin);

  // Whether this thread may give the host engine a collective on tensors that need no copy, without
  // issue(). If the operation is then still pending or has failed, adopt() makes its Work.
  bool mayStartWithoutJob() { return batches_.find() == nullptr && !sequencer_.hasUnpackers(); }
  WorkPtr adopt(const std::shared_ptr<Epoch>& epoch, const CallInfo& call, Staging staging,
                OperationPtr operation);

  void startBatch();
  WorkPtr endBatch();

  // Must be called when a call in a batch has thrown. Torch never ends such a batch, which would
  // then collect all later operations.
  void dropBatch();

  // Called on the thread that has regrouped. Torch leaves a batch open if the program raises inside
  // it, so this drops the thread's batch. If the program does end the batch later, that fails.
  void abandonBatch();

  // If the device engine is in use, waits on the host for its collectives and for the current
  // stream, or until the epoch ends.
  void drainGpu();

  // Waits on the host for every operation issued so far. Throws BrokenWorldError if the epoch is
  // broken, and WaitTimeout.
  void synchronize(const Deadline& deadline);

 private:
  WorkPtr issueOnHost(const std::shared_ptr<Epoch>& epoch, const CallInfo& call, Route route,
                      std::span<StagedRequest> requests, Duration timeout, Batch* batch);
  WorkPtr issueOnDevice(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                        std::span<StagedRequest> requests, SubmitOptions options);
  void awaitIssued(Epoch& epoch, const Deadline& deadline);
  void track(const std::shared_ptr<Job>& job);
  void concludeFinished();

  World& world_;
  DeviceBinding gpu_;
  std::atomic<bool> timing_;
  Tracer tracer_;
  Sequencer sequencer_;
  OpenBatches batches_;

  std::mutex mutex_;                      // Guards jobs_. No tensor is released under it.
  std::vector<std::weak_ptr<Job>> jobs_;  // Those that synchronize() may have to conclude.
};

}  // namespace multiworld
