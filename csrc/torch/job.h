#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "torch/deadline.h"
#include "torch/requests.h"
#include "torch/storage_guard.h"
#include "world/epoch.h"

namespace multiworld {

// One operation of an engine, with the tensors behind its buffers. Any thread may use a job.
//
// To conclude a job is to give the tensors back to the caller. On the host that follows the result,
// and includes unpacking the outputs. On a GPU it happens as soon as the caller's stream waits for
// the kernel, as in torch's NCCL backend.
//
// Releasing a tensor may need the GIL, and unpacking one takes time. So only the user's threads and
// the callback executor do either, never the engine's thread that finishes the operation.
class Job final : public std::enable_shared_from_this<Job>, private Copier {
 public:
  // Submits `requests`, and moves from them. `origin` is the caller's current stream if `engine` is
  // a DeviceEngine, and empty otherwise.
  Job(std::shared_ptr<Epoch> epoch, std::shared_ptr<Engine> engine,
      std::span<StagedRequest> requests, SubmitOptions options,
      std::optional<gpu::Stream> origin = {});

  // For an operation that the caller itself gives to the host engine.
  Job(std::shared_ptr<Epoch> epoch, Staging staging, OperationPtr operation);

  const Epoch& epoch() const { return *epoch_; }
  Operation& operation() const { return *operation_; }
  bool isOnDevice() const { return origin_.has_value(); }

  // The device of the caller's tensors. The host engine serves CUDA tensors too, through copies.
  c10::Device tensorDevice() const {
    return origin_ ? origin_->torch.device() : staging().device();
  }

  // Throws in a forked child.
  Engine& engine() const;

  // Returns whether the operation is done.
  bool poll();

  // On the host, waits for the result. On a GPU, waits for `stage`, and makes the current stream
  // wait for the kernels. Calls `onInterrupt` before it passes on the exception of Ctrl-C.
  void wait(Stage stage, const Deadline& deadline, c10::function_ref<void()> onInterrupt);

  // Cancels a receive that no message has matched yet. Returns false for any other operation.
  bool cancel() const;

  void conclude();
  bool isConcluded() const { return concluded_; }

  // Null until the operation is done, and after a success. It concludes a job that is done.
  std::exception_ptr error();

  // Keeps the job alive until `stage`, and then calls `then` on the callback executor.
  void follow(Stage stage, std::function<void()> then = {});

  // Called when the job's Work is dropped. The operation still runs to its end.
  void abandon();

  // ---- Only on the host.

  const Staging& staging() const { return stagings_.front(); }
  bool needsUnpacking() const { return !origin_ && staging().needsUnpacking(); }

  // Whether the job has yet to write some of its outputs.
  bool isWriting() const {
    return !operation_->done() || (needsUnpacking() && !operation_->error() && !concluded_);
  }

  // Starts a held operation.
  void resume() const { engine().resume(operation_); }

  // Starts a held collective once the `earlier` ones have written its inputs.
  void resumeAfter(std::vector<std::shared_ptr<Job>> earlier);

  // Makes a held send read a copy of its tensor, so that a receive may overwrite the tensor.
  void sendFromCopy();

  // A held transfer starts with its batch. `startBatch` does that early if the program waits for
  // the transfer first. Set it before another thread can see the job.
  void setBatchStarter(std::function<void()> startBatch) { startBatch_ = std::move(startBatch); }
  void startBatch() const {
    if (startBatch_) startBatch_();
  }

  // ---- Only on a GPU (device_job.cc).

  // If the epoch has ended by then, this also waits for the result, which comes at once.
  void awaitLaunch();

  // Makes the current stream wait for the launched operation, and concludes the job.
  void fenceCurrentStream();

  // Completes `future` on a stream that waits for the operation. Returns false, and leaves `future`
  // alone, if the operation is known to have failed.
  bool tryComplete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs);

  float elapsedMilliseconds();

 private:
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only the methods for a GPU call it.
  const gpu::Stream& origin() const { return *origin_; }
  int device() const { return origin().torch.device_index(); }
  std::optional<c10::Device> streamDevice() const {
    return origin_ ? std::optional(origin_->torch.device()) : std::nullopt;
  }
  DeviceEngine& deviceEngine() const { return static_cast<DeviceEngine&>(engine()); }
  gpu::Stream streamOf(StreamHandle handle) const;
  void copyIn(size_t request, StreamHandle stream) override;
  void copyOut(size_t request, StreamHandle stream) override;

  void awaitResult(const Deadline& deadline, c10::function_ref<void()> onInterrupt = [] {});
  void postWhenDone(Operation& awaited, CallbackExecutor::Strand strand,
                    CallbackExecutor::Task task) const;

  const std::shared_ptr<Epoch> epoch_;
  const std::shared_ptr<Engine> engine_;
  const std::optional<gpu::Stream> origin_;
  bool hasTransfers_ = false;
  OperationPtr operation_;
  std::function<void()> startBatch_;
  std::atomic<bool> isKeptAlive_ = false;  // A callback holds the job until Stage::kReleased.

  std::mutex mutex_;  // Held while the caller's tensors are copied. Guards the rest.
  c10::SmallVector<Staging, 1> stagings_;  // By request. Only fenceCurrentStream() removes any.
  StorageGuard guard_;
  std::exception_ptr outputError_;  // Published by concluded_.
  std::atomic<bool> concluded_ = false;
};

}  // namespace multiworld
