#include "torch/nccl_work.h"

#include <ATen/record_function.h>

#include <algorithm>

namespace multiworld {

NcclWork::NcclWork(const CallInfo& call, std::shared_ptr<NcclJob> job, bool blockingWait)
    : Work(job->epoch().rank(), call.type, at::hasCallbacks() ? call.title : nullptr,
           at::hasCallbacks() ? std::optional(call.inputs.vec()) : std::nullopt),
      job_(std::move(job)),
      outputs_(call.outputs.vec()),
      blockingWait_(blockingWait) {
  // The profiler has the kernel's own time from CUDA.
  if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
}

int NcclWork::sourceRank() const {
  const auto& entries = job_->task().request.entries;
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

float NcclWork::getDuration() const {
  const nccl::Task& task = job_->task();
  if (!task.request.timed) {
    throw std::runtime_error(
        "this operation was not timed: set TORCH_NCCL_ENABLE_TIMING=1, or call the group's "
        "_enable_collectives_timing() before it, outside any CUDA graph");
  }
  if (const auto error = job_->error()) std::rethrow_exception(error);
  const gpu::DeviceScope scope(job_->device());
  const auto hasEnded = [](const nccl::Kernel& kernel) {
    return kernel.onStream && nccl::hasPassed(kernel.end);
  };
  if (!task.routed || !std::ranges::all_of(task.kernels, hasEnded)) {
    throw std::runtime_error("an operation has a duration only once its kernel has ended");
  }
  float longest = 0;
  for (const nccl::Kernel& kernel : task.kernels) {
    longest = std::max(longest, nccl::millisecondsBetween(kernel.start, kernel.end));
  }
  return longest;
}

bool NcclWork::wait(std::chrono::milliseconds timeout) {
  hooks.withoutGil([&] {
    const bool forResult = timeout.count() != 0 || blockingWait_;
    forResult ? job_->awaitResult(Deadline(timeout)) : job_->awaitLaunch();
    job_->orderCurrentStream();
    if (job_->epoch().status().ended()) job_->awaitResult(Deadline());
  });
  Work::synchronize();  // NOLINT(bugprone-parent-virtual-call): torch's own bookkeeping.
  const std::exception_ptr error = job_->error();
  if (!error) return true;
  hooks.interrupt();
  std::rethrow_exception(error);
}

void NcclWork::abort() {
  if (job_->poll()) return;
  job_->epoch().revoke({Cause::kAborted, {rank_}, concat("rank ", rank_, " aborted an operation")});
}

c10::intrusive_ptr<c10::ivalue::Future> NcclWork::getFuture() {
  // A collective's future is complete on return, as in torch. Callbacks that start further
  // collectives then run in program order, which is the same on every rank.
  if (job_->task().number != 0) hooks.withoutGil([this] { job_->awaitLaunch(); });

  std::unique_lock lock(mutex_);
  if (future_) return future_;
  auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(), gpu::futureDevices(job_->device()));
  lock.unlock();

  const auto complete = [job = job_, future, outputs = outputs_] {
    try {
      hooks.withoutGil([&] { job->awaitLaunch(); });
      if (!job->error()) return job->complete(*future, outputs);
      job->orderCurrentStream();
      future->setError(hooks.wrapFutureError(job->error()));
    } catch (const std::exception&) {
      future->setErrorIfNeeded(std::current_exception());
    }
  };
  job_->task().launched.done() ? complete() : job_->afterLaunch(complete);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> NcclWork::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  job_->afterResult([job = job_, future] {
    future->markCompleted(static_cast<int64_t>(resultOf(job->error())));
  });
  return future;
}

}  // namespace multiworld
