#include "torch/job.h"

#include "torch/waiting.h"

namespace multiworld {

Job::Job(std::shared_ptr<Epoch> epoch, std::shared_ptr<Operation> operation, Staging staging,
         std::function<void()> beforeWaiting)
    : epoch_(std::move(epoch)),
      operation_(std::move(operation)),
      staging_(std::move(staging)),
      beforeWaiting_(std::move(beforeWaiting)) {
  if (operation_->done() && !needsUnpacking()) {
    concluded_ = true;
  } else {
    guard_.protect(staging_.accesses());
  }
}

host::Engine& Job::host() const {
  if (epoch_->runtime().isInherited()) {
    throw std::runtime_error("this Work belongs to the process that this one was forked from");
  }
  return epoch_->host();
}

host::Engine& Job::hostOnceStarted() const {
  host::Engine& engine = host();
  startNow();
  return engine;
}

void Job::sendFromCopy() {
  auto& message = dynamic_cast<transport::Message&>(*operation_);
  message.buffer = staging_.copyOf(message.buffer);
}

void Job::post(Duration timeout) const {
  host().post(std::dynamic_pointer_cast<transport::Message>(operation_), timeout);
}

bool Job::cancel() const {
  auto* const message = dynamic_cast<transport::Message*>(operation_.get());
  return message != nullptr && hostOnceStarted().cancel(*message);
}

std::exception_ptr Job::conclude() {
  if (!concluded_) completeOutputs();
  if (!operation_->error()) return outputError_;
  if (epoch_->status().ended()) epoch_->markReported();
  return errorOf(*operation_);
}

void Job::completeOutputs() {
  StorageGuard::Released released;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  if (concluded_) return;
  if (!operation_->error()) {
    if (needsUnpacking()) staging_.unpack();
    if (staging_.hasOutputMoved()) {
      outputError_ = std::make_exception_ptr(ResultLost());
      epoch_->noteLostResult();
    }
  }
  released = guard_.release();
  concluded_ = true;
}

// If the epoch has ended, the job may be concluded already, and its tensors' memory gone.
void Job::repack() {
  const std::lock_guard lock(mutex_);
  if (!concluded_) staging_.repack();
}

void Job::startAfter(std::vector<std::shared_ptr<Job>> earlier) {
  const std::shared_ptr<Job> last = earlier.back();  // Collectives end in order.
  last->postWhenDone(this, [self = shared_from_this(), earlier = std::move(earlier)] {
    try {
      for (const auto& job : earlier) job->conclude();
      self->repack();
    } catch (const std::exception& error) {
      const int rank = self->epoch_->rank();
      return self->epoch_->revoke(
          {Cause::kAborted, {rank}, concat("rank ", rank, " failed: ", error.what())});
    }
    self->host().release(*self->operation_);
  });
}

void Job::postWhenDone(CallbackExecutor::Strand strand, CallbackExecutor::Task task) const {
  operation_->whenDone(
      [&callbacks = epoch_->runtime().callbacks, strand, task = std::move(task)]() mutable {
        callbacks.post(strand, std::exchange(task, nullptr));
      });
}

void Job::follow(std::function<void()> then) {
  followed_ = true;
  // A world's callbacks keep their order. But a callback may wait for work that it has started
  // itself, as PowerSGD's do, so what follows such work must not queue behind that callback.
  const CallbackExecutor::Strand strand =
      CallbackExecutor::isCurrentThread() ? static_cast<void*>(this) : static_cast<void*>(&host());
  postWhenDone(strand, [self = shared_from_this(), then = std::move(then)] {
    self->conclude();
    if (then) then();
  });
}

void Job::abandon() {
  if (!operation_->done() && !followed_ && !epoch_->runtime().isInherited()) follow();
}

}  // namespace multiworld
