#include "torch/nccl_work.h"

#include <ATen/record_function.h>

namespace multiworld {

NcclWork::NcclWork(c10d::OpType type, const char* title, c10::ArrayRef<at::Tensor> inputs,
                   std::shared_ptr<NcclJob> job, std::vector<at::Tensor> outputs)
    : Work(job->epoch().rank(), type, at::hasCallbacks() ? title : nullptr,
           at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      job_(std::move(job)),
      outputs_(std::move(outputs)) {
  if (job_->needsUnpacking()) job_->afterVerdict([] {});
  // The profiler has the kernel's own time from CUDA.
  if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
}

int NcclWork::sourceRank() const {
  const auto& entries = job_->task().entries;
  const auto* transfer =
      entries.size() == 1 ? std::get_if<nccl::Transfer>(entries.data()) : nullptr;
  if (transfer == nullptr || transfer->outgoing) {
    throw std::runtime_error("only a receive has a source rank");
  }
  return transfer->peer;
}

std::vector<at::Tensor> NcclWork::result() {
  if (const auto error = job_->error()) std::rethrow_exception(error);
  return outputs_;
}

bool NcclWork::wait(std::chrono::milliseconds timeout) {
  withoutInterpreter([&] {
    timeout.count() != 0 ? job_->awaitVerdict(Patience(timeout)) : job_->awaitLaunch();
    job_->orderCurrentStream();
    if (job_->epoch().fate().ended()) job_->awaitVerdict(Patience());
  });
  Work::synchronize();  // NOLINT(bugprone-parent-virtual-call): torch's own bookkeeping.
  const std::exception_ptr error = job_->error();
  if (!error) return true;
  interpreterHooks.interrupt();
  std::rethrow_exception(error);
}

void NcclWork::abort() {
  if (job_->poll()) return;
  job_->epoch().revoke({Cause::kAborted, {rank_}, concat("rank ", rank_, " aborted an operation")});
}

c10::intrusive_ptr<c10::ivalue::Future> NcclWork::getFuture() {
  // A collective's future is complete on return, as in torch. Callbacks that start further
  // collectives then run in program order, which is the same on every rank.
  if (job_->task().number != 0) withoutInterpreter([this] { job_->awaitLaunch(); });

  std::unique_lock lock(mutex_);
  if (future_) return future_;
  auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(), gpu::futureDevices(job_->device()));
  lock.unlock();

  const auto complete = [job = job_, future, outputs = outputs_] {
    try {
      withoutInterpreter([&] { job->awaitLaunch(); });
      if (!job->error()) return job->complete(*future, outputs);
      job->orderCurrentStream();
      future->setError(interpreterHooks.forFuture(job->error()));
    } catch (const std::exception&) {
      future->setErrorIfNeeded(std::current_exception());
    }
  };
  job_->task().launched.done() ? complete() : job_->afterLaunch(complete);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> NcclWork::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  job_->afterVerdict([job = job_, future] {
    future->markCompleted(static_cast<int64_t>(resultOf(job->error())));
  });
  return future;
}

}  // namespace multiworld
