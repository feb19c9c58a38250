#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "torch/job.h"

namespace multiworld {

// The c10d handle for one or more jobs of the host engine. They complete whether or not anyone
// waits, polls or keeps the handle.
class HostWork final : public c10d::Work {
 public:
  using Jobs = c10::SmallVector<std::shared_ptr<Job>, 1>;

  // `title` and `inputs` are for the profiler.
  HostWork(int rank, c10d::OpType type, const char* title, c10::ArrayRef<at::Tensor> inputs,
           Jobs jobs, std::vector<at::Tensor> outputs);
  ~HostWork() override;

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  uint64_t getSequencenumber() const override;

  // Throws BrokenWorldError if the work failed, and WaitTimeout if `timeout` passed first. Ctrl-C
  // cancels a receive that nothing has matched, so that it cannot swallow a later message.
  bool wait(std::chrono::milliseconds timeout) override;

  // Cancels receives that nothing has matched. Anything else that is pending involves a peer, so
  // giving it up breaks the world.
  void abort() override;

  // Cancels the receives that nothing has matched, and returns whether that was all of the work.
  bool cancel();

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

  const Jobs& jobs() const { return jobs_; }
  const std::vector<at::Tensor>& outputs() const { return outputs_; }

 private:
  bool isDone() const;

  // Calls `then` with the first error, or null: at once if all is done, else on the callback pool.
  void whenDone(std::function<void(std::exception_ptr)> then);

  const Jobs jobs_;
  const std::vector<at::Tensor> outputs_;
  std::function<void()> endProfile_;                // May be called more than once.
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Guarded by mutex_.
};

}  // namespace multiworld
