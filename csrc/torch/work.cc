#include "torch/work.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "torch/waiting.h"

namespace multiworld {
namespace {

// Concludes every job, since each has its own outputs to complete.
std::exception_ptr firstErrorOf(const HostWork::Jobs& jobs) {
  std::exception_ptr first;
  for (const auto& job : jobs) {
    std::exception_ptr error = job->conclude();
    if (!first) first = std::move(error);
  }
  return first;
}

}  // namespace

HostWork::HostWork(int rank, c10d::OpType type, const char* title, c10::ArrayRef<at::Tensor> inputs,
                   Jobs jobs, std::vector<at::Tensor> outputs)
    : Work(rank, type, at::hasCallbacks() ? title : nullptr,
           at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      jobs_(std::move(jobs)),
      outputs_(std::move(outputs)) {
  for (const auto& job : jobs_) {
    if (!job->needsUnpacking()) continue;
    job->operation().done() ? (void)job->conclude() : job->follow();
  }
  if (recordFunctionEndCallback_) {
    endProfile_ = [once = std::make_shared<std::once_flag>(),
                   end = std::exchange(recordFunctionEndCallback_, nullptr)] {
      std::call_once(*once, end);
    };
    whenDone([end = endProfile_](const std::exception_ptr&) { end(); });
  }
}

HostWork::~HostWork() {
  for (const auto& job : jobs_) job->abandon();
}

bool HostWork::isDone() const {
  return std::ranges::all_of(jobs_, [](const auto& job) { return job->operation().done(); });
}

bool HostWork::isCompleted() {
  if (!std::ranges::all_of(jobs_, &Job::poll)) return false;
  firstErrorOf(jobs_);
  return true;
}

bool HostWork::isSuccess() const {
  return isDone() && !firstErrorOf(jobs_);
}

std::exception_ptr HostWork::exception() const {
  return isDone() ? firstErrorOf(jobs_) : nullptr;
}

int HostWork::sourceRank() const {
  const auto* message =
      jobs_.size() == 1 ? dynamic_cast<const transport::Message*>(&jobs_[0]->operation()) : nullptr;
  if (message == nullptr || message->outgoing || !isSuccess()) {
    throw std::runtime_error("only a receive that has succeeded has a source rank");
  }
  return message->peer;
}

std::vector<at::Tensor> HostWork::result() {
  if (!isDone()) throw std::runtime_error("the work is not complete: wait for it first");
  if (const auto error = firstErrorOf(jobs_)) std::rethrow_exception(error);
  return outputs_;
}

uint64_t HostWork::getSequencenumber() const {
  const auto* last =
      jobs_.empty() ? nullptr : dynamic_cast<const host::Collective*>(&jobs_.back()->operation());
  return last != nullptr ? last->roll : 0;
}

bool HostWork::wait(std::chrono::milliseconds timeout) {
  const Deadline deadline(timeout);
  for (const auto& job : jobs_) {
    if (job->operation().done()) continue;
    deadline.await([&job](Time until) { return job->wait(until); }, [this] { cancel(); });
  }
  const std::exception_ptr error = firstErrorOf(jobs_);
  if (endProfile_) endProfile_();
  synchronize();
  if (!error) return true;
  hooks.interrupt();
  std::rethrow_exception(error);
}

bool HostWork::cancel() {
  return std::ranges::count_if(jobs_, &Job::cancel) == std::ssize(jobs_);
}

void HostWork::abort() {
  cancel();
  if (isDone()) return;
  jobs_[0]->epoch().revoke(
      {Cause::kAborted, {rank_}, concat("rank ", rank_, " aborted an operation")});
}

void HostWork::whenDone(std::function<void(std::exception_ptr)> then) {
  if (isDone()) return then(firstErrorOf(jobs_));
  struct Countdown {
    std::atomic<size_t> left;
    Jobs jobs;
    std::function<void(std::exception_ptr)> then;
  };
  const auto all = std::make_shared<Countdown>(jobs_.size(), jobs_, std::move(then));
  for (const auto& job : jobs_) {
    job->follow([all] {
      if (--all->left == 0) all->then(firstErrorOf(all->jobs));
    });
  }
  jobs_[0]->epoch().host().proceedUnattended();
}

c10::intrusive_ptr<c10::ivalue::Future> HostWork::getFuture() {
  for (const auto& job : jobs_) job->startNow();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const std::optional<int> device = jobs_.empty() ? std::nullopt : jobs_[0]->stagedFrom();
  auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(),
      device ? gpu::futureDevices(*device) : std::vector<c10::Device>());
  lock.unlock();
  whenDone([held = future, device, outputs = outputs_](const std::exception_ptr& error) mutable {
    // Its callbacks inherit the current device, and its events should be freed there.
    std::optional<gpu::DeviceScope> scope;
    if (device) scope.emplace(*device);
    const auto future = std::move(held);
    error ? future->setError(hooks.wrapFutureError(error)) : future->markCompleted(outputs);
  });
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> HostWork::getFutureResult() {
  for (const auto& job : jobs_) job->startNow();
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  whenDone([future](const std::exception_ptr& error) {
    future->markCompleted(static_cast<int64_t>(resultOf(error)));
  });
  return future;
}

}  // namespace multiworld
