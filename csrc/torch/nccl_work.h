#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "torch/nccl_job.h"

namespace multiworld {

// The c10d handle for a job of the NCCL engine.
//
// wait() without a timeout and getFuture() only order streams, as in torch's NCCL backend, so they
// report a failure only if it is known already. Everything else reports the verdict.
class NcclWork final : public c10d::Work {
 public:
  // `title` and `inputs` are for the profiler.
  NcclWork(c10d::OpType type, const char* title, c10::ArrayRef<at::Tensor> inputs,
           std::shared_ptr<NcclJob> job, std::vector<at::Tensor> outputs);
  ~NcclWork() override { job_->abandon(); }

  bool isCompleted() override { return job_->poll(); }
  bool isSuccess() const override { return job_->poll() && !job_->error(); }
  std::exception_ptr exception() const override { return job_->error(); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  uint64_t getSequencenumber() const override { return job_->task().number; }

  // Throws BrokenWorldError, and WaitTimeout if `timeout` passes before the verdict.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait({}); }
  void blockCurrentStream() override { wait({}); }

  // NCCL cannot withdraw one operation, so giving up a pending one breaks the world.
  void abort() override;

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  const std::shared_ptr<NcclJob> job_;
  const std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Guarded by mutex_.
};

}  // namespace multiworld
