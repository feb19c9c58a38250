#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "torch/job.h"

namespace multiworld {

// One call of a backend, as torch's tools show it.
struct CallInfo {
  c10d::OpType type;
  const char* title = nullptr;  // For the profiler.
  c10::ArrayRef<at::Tensor> inputs{};
  c10::ArrayRef<at::Tensor> outputs{};
  bool synchronous = false;
};

// The c10d handle for any number of host jobs, or for one job on a GPU. Jobs complete whether or
// not anyone waits, polls or keeps the handle.
//
// On a GPU, getFuture() and wait() without a timeout only order streams, as in torch's NCCL
// backend. So they report a failure only if it is known already.
class Work final : public c10d::Work {
 public:
  using Jobs = c10::SmallVector<std::shared_ptr<Job>, 1>;

  // With `blockingWait`, wait() always waits for the result.
  Work(int rank, const CallInfo& call, Jobs jobs, bool blockingWait = false);

  // For a call that was over when it returned. `error` is null for a success.
  Work(int rank, const CallInfo& call, std::exception_ptr error);

  ~Work() override;

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  uint64_t getSequencenumber() const override;
  float getDuration() const override;

  // Throws BrokenWorldError if the work failed, and WaitTimeout if `timeout` passed first. Ctrl-C
  // cancels an unmatched host receive, which would otherwise consume a later message.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override;

  // Cancels unmatched host receives. Any other pending operation involves a peer, so giving it up
  // breaks the world.
  void abort() override;

  // Cancels unmatched host receives, and returns whether they were all of the work.
  bool cancel();

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

  const Jobs& jobs() const { return jobs_; }

 private:
  bool isOnDevice() const { return !jobs_.empty() && jobs_[0]->isOnDevice(); }
  bool hasReached(Stage stage) const;

  // Calls `then` at once if all jobs have reached `stage`, and otherwise on the callback executor.
  void whenReached(Stage stage, std::function<void()> then);

  const Jobs jobs_;
  const std::vector<at::Tensor> outputs_;
  const bool blockingWait_;
  std::exception_ptr error_;                        // Only for a Work without jobs.
  std::function<void()> endProfile_;                // May be called more than once.
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Guarded by mutex_.
};

// The error with which an operation on `epoch` would fail now, or null.
std::exception_ptr endErrorOf(const Epoch& epoch);

}  // namespace multiworld
