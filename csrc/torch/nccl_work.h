#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "torch/nccl_job.h"
#include "torch/tracer.h"

namespace multiworld {

// The c10d handle for a job of the NCCL engine.
//
// wait() without a timeout and getFuture() only order streams, as in torch's NCCL backend, so they
// report a failure only if it is known already. Everything else reports the task's result.
class NcclWork final : public c10d::Work {
 public:
  // With `blockingWait`, every wait() waits for the result.
  NcclWork(const CallInfo& call, std::shared_ptr<NcclJob> job, bool blockingWait);
  ~NcclWork() override { job_->abandon(); }

  bool isCompleted() override { return job_->poll(); }
  bool isSuccess() const override { return job_->poll() && !job_->error(); }
  std::exception_ptr exception() const override { return job_->error(); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  uint64_t getSequencenumber() const override { return job_->task().number; }

  // Milliseconds on the GPU. It needs timing, and a success.
  float getDuration() const override;

  // Throws BrokenWorldError, and WaitTimeout if `timeout` passes before the result.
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
  const bool blockingWait_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Guarded by mutex_.
};

}  // namespace multiworld
