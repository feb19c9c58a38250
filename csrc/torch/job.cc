#include "torch/job.h"

namespace multiworld {
namespace {

// The error of an operation that is done, as torch's callers expect it. Null for success.
std::exception_ptr errorOf(const Operation& operation) {
  try {
    if (operation.error()) std::rethrow_exception(operation.error());
    return nullptr;
  } catch (const BrokenWorld& broken) {
    return std::make_exception_ptr(BrokenWorldError(broken));
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

Job::Job(std::shared_ptr<Epoch> epoch, std::shared_ptr<Engine> engine,
         std::span<StagedRequest> requests, SubmitOptions options,
         std::optional<gpu::Stream> origin)
    : epoch_(std::move(epoch)), engine_(std::move(engine)), origin_(origin) {
  c10::SmallVector<Request, 1> submitted;
  for (auto& [request, staging] : requests) {
    hasTransfers_ = hasTransfers_ || std::holds_alternative<Transfer>(request);
    if (origin_) {
      options.stream = origin_->handle;
      for (const Access& access : staging.accesses()) options.extents.push_back(access.extent);
      if (staging.copiesInputs() || staging.needsUnpacking()) options.copier = this;
    }
    submitted.push_back(std::move(request));
    stagings_.push_back(std::move(staging));
  }
  operation_ = engine_->submit(submitted, std::move(options));

  const bool hasWorkLeft =
      origin_ ? !deviceEngine().runsOnCallersStream(*operation_) : needsUnpacking();
  if (!hasWorkLeft && operation_->at(Stage::kLaunched).done()) {
    concluded_.store(true, std::memory_order_relaxed);
    return;
  }
  for (const Staging& staging : stagings_) guard_.protect(staging.accesses());
}

Job::Job(std::shared_ptr<Epoch> epoch, Staging staging, OperationPtr operation)
    : epoch_(std::move(epoch)), engine_(epoch_, &epoch_->host()), operation_(std::move(operation)) {
  guard_.protect(stagings_.emplace_back(std::move(staging)).accesses());
}

Engine& Job::engine() const {
  if (epoch_->runtime().isInherited()) {
    throw std::runtime_error("this Work belongs to the process that this one was forked from");
  }
  return *engine_;
}

bool Job::poll() {
  if (!operation_->done()) {
    Engine& engine = this->engine();
    startBatch();
    const c10::OptionalDeviceGuard guard(streamDevice());
    if (!engine.poll(*operation_)) return false;
  }
  conclude();
  return true;
}

void Job::wait(Stage stage, const Deadline& deadline, c10::function_ref<void()> onInterrupt) {
  if (!origin_) return awaitResult(deadline, onInterrupt);
  hooks.withoutGil([&] {
    stage == Stage::kDone ? awaitResult(deadline) : awaitLaunch();
    fenceCurrentStream();
    if (epoch_->status().ended()) awaitResult(Deadline());
  });
}

void Job::awaitResult(const Deadline& deadline, c10::function_ref<void()> onInterrupt) {
  if (operation_->done()) return;
  Engine& engine = this->engine();
  startBatch();
  const auto waitUntil = [&](Time until) {
    const c10::OptionalDeviceGuard guard(streamDevice());
    return engine.wait(operation_, until);
  };
  deadline.await(waitUntil, onInterrupt);
}

bool Job::cancel() const {
  if (operation_->transfer() == nullptr) return false;
  Engine& engine = this->engine();
  startBatch();
  return engine.cancel(*operation_);
}

void Job::conclude() {
  if (concluded_) return;
  StorageGuard::Released released;  // Dropped after the lock, because that may need the GIL.
  const std::lock_guard lock(mutex_);
  if (concluded_) return;
  if (!origin_ && !operation_->error()) {
    if (needsUnpacking()) staging().unpack();
    if (staging().hasOutputMoved()) {
      outputError_ = std::make_exception_ptr(ResultLost());
      epoch_->noteLostResult();
    }
  }
  released = guard_.release();
  concluded_ = true;
}

std::exception_ptr Job::error() {
  if (!operation_->done()) return nullptr;
  conclude();
  if (!operation_->error()) return outputError_;
  if (epoch_->status().ended()) epoch_->markReported();
  return errorOf(*operation_);
}

void Job::sendFromCopy() {
  Bytes& buffer = operation_->transfer()->buffer;
  buffer = stagings_.front().copyOf(buffer);
}

void Job::resumeAfter(std::vector<std::shared_ptr<Job>> earlier) {
  Operation& last = earlier.back()->operation();  // Collectives finish in order.
  postWhenDone(last, this, [self = shared_from_this(), earlier = std::move(earlier)] {
    try {
      for (const auto& job : earlier) job->conclude();
      // If the epoch has ended, the job may be concluded already, and its tensors' memory freed.
      const std::lock_guard lock(self->mutex_);
      if (!self->concluded_) self->staging().repack();
    } catch (const std::exception& error) {
      const int rank = self->epoch_->rank();
      return self->epoch_->revoke(
          {Cause::kAborted, {rank}, concat("rank ", rank, " failed: ", error.what())});
    }
    self->resume();
  });
}

void Job::postWhenDone(Operation& awaited, CallbackExecutor::Strand strand,
                       CallbackExecutor::Task task) const {
  awaited.whenDone(
      [&callbacks = epoch_->runtime().callbacks, strand, task = std::move(task)]() mutable {
        callbacks.post(strand, std::exchange(task, nullptr));
      });
}

void Job::follow(Stage stage, std::function<void()> then) {
  Operation& awaited = operation_->at(stage);
  if (&awaited == &operation_->at(Stage::kReleased)) isKeptAlive_ = true;

  // The callbacks of one engine run in order. But a callback may wait for work that it has started
  // itself, as PowerSGD's do, so the callbacks of that work need a strand of their own.
  const CallbackExecutor::Strand strand =
      CallbackExecutor::isCurrentThread() ? static_cast<void*>(this) : &engine();
  postWhenDone(awaited, strand, [self = shared_from_this(), then = std::move(then)]() mutable {
    // `then` is destroyed while the device is current. Torch 2.11 frees a future's events by
    // switching devices and back, which would otherwise create a context on device 0.
    const c10::OptionalDeviceGuard guard(self->streamDevice());
    if (self->operation_->done()) self->conclude();
    if (then) std::exchange(then, nullptr)();
  });
}

void Job::abandon() {
  if (operation_->at(Stage::kReleased).done() || isKeptAlive_) return;
  if (epoch_->runtime().isInherited()) return;
  if (origin_) {
    // Once fenceCurrentStream() has released the tensors, there is nothing to keep alive.
    const std::lock_guard lock(mutex_);
    if (stagings_.empty()) return;
  }
  follow(Stage::kReleased);
}

}  // namespace multiworld
