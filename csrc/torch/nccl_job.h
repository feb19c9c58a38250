#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/engine.h"
#include "torch/gpu.h"
#include "torch/staging.h"
#include "torch/storage_guard.h"
#include "torch/waiting.h"
#include "world/epoch.h"

namespace multiworld {

// Operations that go to NCCL together, and the tensors behind the buffers of each.
struct NcclBatch {
  std::vector<nccl::Entry> entries;
  std::vector<Staging> stagings;
};

// One task of the NCCL engine, with the tensors that it uses. Any thread may use it.
//
// Torch's allocator hands freed memory to later work on the stream that allocated it. So, as in
// torch's NCCL backend, a collective's tensors are held until the stream of the call has been put
// behind the kernel, and a transfer's until the kernel has ended. As in Job, only the user's
// threads and the callback pool let go of them.
class NcclJob : public std::enable_shared_from_this<NcclJob>, private nccl::Copier {
 public:
  // Submits `request`, whose entries `stagings` belong to, after what is now on `origin`.
  NcclJob(std::shared_ptr<Epoch> epoch, std::shared_ptr<nccl::Engine> engine,
          const gpu::Stream& origin, nccl::Submission request, std::vector<Staging> stagings);

  const Epoch& epoch() const { return *epoch_; }
  nccl::Task& task() const { return *task_; }
  int device() const { return engine_->device(); }

  // Makes resizing its tensors an error until the job is waited for or is seen to have its result.
  void forbidResizing();
  void allowResizing();

  // Whether the task has its result.
  bool poll();
  void awaitResult(const Deadline& deadline);

  // If the epoch is over by then, this waits for the result too, which is then at hand.
  void awaitLaunch();

  // Null while there is no result, and after a success.
  std::exception_ptr error() const;

  // These two need the launch. They put the current stream, or whoever uses `future`, behind the
  // outputs.
  void orderCurrentStream();
  void complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs);

  // Each keeps this job alive until then, and calls `then` on the callback pool.
  void afterLaunch(std::function<void()> then) { after(task_->launched, std::move(then)); }
  void afterResult(std::function<void()> then);

  // For whoever drops the job: its tensors stay for as long as they are in use.
  void abandon();

 private:
  nccl::TaskPtr submit(nccl::Submission request);
  void copyIn(size_t entry, nccl::StreamHandle stream) override;
  void copyOut(size_t entry, nccl::StreamHandle stream) override;
  gpu::Stream streamOf(nccl::StreamHandle handle) const;
  nccl::Engine& engine() const;
  void after(Operation& step, std::function<void()> then);
  void order(const gpu::Stream& stream);

  const std::shared_ptr<Epoch> epoch_;
  const std::shared_ptr<nccl::Engine> engine_;
  const gpu::Stream origin_;

  std::mutex mutex_;  // Guards guard_, and stagings_ after the launch, before which they are fixed.
  StorageGuard guard_;
  std::vector<Staging> stagings_;

  const nccl::TaskPtr task_;
};

}  // namespace multiworld
