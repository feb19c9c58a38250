#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/engine.h"
#include "torch/gpu.h"
#include "torch/staging.h"
#include "torch/waiting.h"
#include "world/epoch.h"

namespace multiworld {

// Operations that go to NCCL together, and the tensors behind their buffers.
struct NcclBatch {
  std::vector<nccl::Entry> entries;
  std::vector<Staging> stagings;
};

// One task of the NCCL engine, with the tensors that it uses. Any thread may use it.
//
// Torch's allocator hands freed memory to later work on the stream that allocated it. So tensors
// are held until the stream of the call has been put behind the kernel, or else until the kernel
// has ended; and as in Job, only the user's threads and the callback pool let go of them.
class NcclJob : public std::enable_shared_from_this<NcclJob> {
 public:
  // Submits `batch`, to run after what is now on the current stream.
  NcclJob(std::shared_ptr<Epoch> epoch, std::shared_ptr<nccl::Engine> engine, NcclBatch batch,
          Duration timeout);

  const Epoch& epoch() const { return *epoch_; }
  const nccl::Task& task() const { return *task_; }
  int device() const { return engine_->streams().device(); }
  bool needsUnpacking() const { return needsUnpacking_; }

  // Whether both have collectives, and a copy in either would put `later` before this one's
  // outputs.
  bool mustPrecede(const NcclBatch& later);

  // Whether there is a verdict, and after a success the outputs are in place.
  bool poll();
  void awaitVerdict(const Patience& patience);

  // If the epoch is over by then, this waits for the verdict too, which is then at hand.
  void awaitLaunch();

  // Null while there is no verdict, and after a success.
  std::exception_ptr error() const { return task_->done() ? errorOf(*task_) : nullptr; }

  // These two need the launch. They put the current stream, or whoever uses `future`, behind the
  // outputs.
  void orderCurrentStream();
  void complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs);

  // Each keeps this job alive until then, and calls `then` on the callback pool.
  void afterLaunch(std::function<void()> then) { after(task_->launched, std::move(then)); }
  void afterVerdict(std::function<void()> then);

  // For whoever drops the job: its tensors stay for as long as they are in use.
  void abandon();

 private:
  nccl::Engine& engine() const;
  void after(Operation& step, std::function<void()> then);
  void order(const gpu::Stream& stream);
  void unpack();

  const std::shared_ptr<Epoch> epoch_;
  const std::shared_ptr<nccl::Engine> engine_;
  const gpu::Stream origin_;  // The stream of the call.
  const bool needsUnpacking_;
  const nccl::TaskPtr task_;

  std::once_flag unpacking_;
  nccl::Streams::Event unpacked_;  // Published by unpacking_.

  std::mutex mutex_;  // Guards stagings_, unless they need unpacking: then they never change.
  std::vector<Staging> stagings_;
};

}  // namespace multiworld
