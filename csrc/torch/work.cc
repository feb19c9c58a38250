#include "torch/work.h"

#include <ATen/record_function.h>

#include <algorithm>

namespace multiworld {
namespace {

// Asks every job, because that also concludes each of them.
std::exception_ptr firstErrorOf(const Work::Jobs& jobs, std::exception_ptr first) {
  for (const auto& job : jobs) {
    std::exception_ptr error = job->error();
    if (!first) first = std::move(error);
  }
  return first;
}

c10d::WorkResult resultOf(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
    return c10d::WorkResult::SUCCESS;
  } catch (const BrokenWorldError& failed) {
    return failed.broken.failure.cause == Cause::kTimeout ? c10d::WorkResult::TIMEOUT
                                                          : c10d::WorkResult::COMM_ERROR;
  } catch (...) {
    return c10d::WorkResult::UNKNOWN;
  }
}

// A future must know the GPUs of its tensors, to order streams behind them.
std::vector<c10::Device> devicesOf(const Work::Jobs& jobs, const std::vector<at::Tensor>& outputs) {
  std::vector<c10::Device> devices;
  const auto add = [&devices](c10::Device device) {
    if (!device.is_cpu() && std::ranges::count(devices, device) == 0) devices.push_back(device);
  };
  for (const auto& job : jobs) add(job->tensorDevice());
  for (const at::Tensor& output : outputs) add(output.device());
  return devices;
}

}  // namespace

Work::Work(int rank, const CallInfo& call, Jobs jobs, bool blockingWait)
    : c10d::Work(rank, call.type, at::hasCallbacks() ? call.title : nullptr,
                 at::hasCallbacks() ? std::optional(call.inputs.vec()) : std::nullopt),
      jobs_(std::move(jobs)),
      outputs_(call.outputs.vec()),
      blockingWait_(blockingWait) {
  for (const auto& job : jobs_) {
    if (!job->needsUnpacking()) continue;
    job->operation().done() ? job->conclude() : job->follow(Stage::kDone);
  }
  if (!recordFunctionEndCallback_) return;
  endProfile_ = [once = std::make_shared<std::once_flag>(),
                 end = std::exchange(recordFunctionEndCallback_, nullptr)] {
    std::call_once(*once, end);
  };
  // The profiler learns a kernel's duration from CUDA.
  isOnDevice() ? endProfile_() : whenReached(Stage::kDone, endProfile_);
}

Work::Work(int rank, const CallInfo& call, std::exception_ptr error) : Work(rank, call, Jobs()) {
  error_ = std::move(error);
}

Work::~Work() {
  for (const auto& job : jobs_) job->abandon();
}

bool Work::hasReached(Stage stage) const {
  return std::ranges::all_of(jobs_,
                             [stage](auto& job) { return job->operation().at(stage).done(); });
}

bool Work::isCompleted() {
  return std::ranges::all_of(jobs_, &Job::poll);
}

bool Work::isSuccess() const {
  // Polling a host job would start its batch early.
  return (isOnDevice() ? jobs_[0]->poll() : hasReached(Stage::kDone)) && !exception();
}

std::exception_ptr Work::exception() const {
  return hasReached(Stage::kDone) ? firstErrorOf(jobs_, error_) : nullptr;
}

int Work::sourceRank() const {
  const Transfer* transfer = jobs_.size() == 1 ? jobs_[0]->operation().transfer() : nullptr;
  if (transfer == nullptr || transfer->outgoing || !(isOnDevice() || isSuccess())) {
    throw std::runtime_error("only a receive that has succeeded has a source rank");
  }
  return transfer->peer;
}

std::vector<at::Tensor> Work::result() {
  if (!isOnDevice() && !hasReached(Stage::kDone)) {
    throw std::runtime_error("the work is not complete: wait for it first");
  }
  if (const auto error = exception()) std::rethrow_exception(error);
  return outputs_;
}

uint64_t Work::getSequencenumber() const {
  return jobs_.empty() ? 0 : jobs_.back()->operation().sequence;
}

float Work::getDuration() const {
  return isOnDevice() ? jobs_[0]->elapsedMilliseconds() : c10d::Work::getDuration();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  const Deadline deadline(timeout);
  const Stage stage = timeout.count() != 0 || blockingWait_ ? Stage::kDone : Stage::kLaunched;
  for (const auto& job : jobs_) job->wait(stage, deadline, [this] { cancel(); });
  const std::exception_ptr error = firstErrorOf(jobs_, error_);
  if (endProfile_) endProfile_();
  c10d::Work::synchronize();  // Torch's own bookkeeping.
  if (!error) return true;
  hooks.interrupt();
  std::rethrow_exception(error);
}

void Work::synchronize() {
  isOnDevice() ? (void)wait({}) : c10d::Work::synchronize();
}

void Work::blockCurrentStream() {
  isOnDevice() ? (void)wait({}) : c10d::Work::blockCurrentStream();
}

bool Work::cancel() {
  return std::ranges::count_if(jobs_, &Job::cancel) == std::ssize(jobs_);
}

void Work::abort() {
  cancel();
  if (isCompleted()) return;
  jobs_[0]->epoch().revoke(
      {Cause::kAborted, {rank_}, concat("rank ", rank_, " aborted an operation")});
}

void Work::whenReached(Stage stage, std::function<void()> then) {
  if (hasReached(stage)) return then();
  struct Countdown {
    std::atomic<size_t> left;
    std::function<void()> then;
  };
  const auto all = std::make_shared<Countdown>(jobs_.size(), std::move(then));
  for (const auto& job : jobs_) {
    job->follow(stage, [all] {
      if (--all->left == 0) std::exchange(all->then, nullptr)();
    });
  }
  // A launch needs no help. All the jobs have one engine, which attends to them together.
  if (stage == Stage::kDone || !isOnDevice()) jobs_[0]->engine().expedite(jobs_[0]->operation());
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  for (const auto& job : jobs_) job->startBatch();
  // On a GPU, a collective's future is complete on return, as in torch. Callbacks that start
  // further collectives then run in program order, which is the same on every rank.
  if (isOnDevice() && getSequencenumber() != 0) {
    hooks.withoutGil([this] { jobs_[0]->awaitLaunch(); });
  }
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                                   devicesOf(jobs_, outputs_));
  lock.unlock();

  whenReached(Stage::kLaunched, [held = future, jobs = jobs_, outputs = outputs_, known = error_,
                                 onDevice = isOnDevice()]() mutable {
    // The future's callbacks inherit the current device, and its events must be freed there.
    c10::OptionalDeviceGuard guard;
    if (!held->devices().empty()) guard.reset_device(held->devices().front());
    const auto future = std::move(held);
    try {
      if (onDevice && jobs[0]->tryComplete(*future, outputs)) return;
      const std::exception_ptr error = firstErrorOf(jobs, known);
      error ? future->setError(hooks.wrapFutureError(error)) : future->markCompleted(outputs);
    } catch (const std::exception&) {
      future->setErrorIfNeeded(std::current_exception());
    }
  });
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  for (const auto& job : jobs_) job->startBatch();
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  whenReached(Stage::kDone, [future, jobs = jobs_, known = error_] {
    future->markCompleted(static_cast<int64_t>(resultOf(firstErrorOf(jobs, known))));
  });
  return future;
}

std::exception_ptr endErrorOf(const Epoch& epoch) {
  const auto ending = epoch.endError();
  return ending ? std::make_exception_ptr(BrokenWorldError(*ending)) : nullptr;
}

}  // namespace multiworld
