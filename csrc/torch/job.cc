#include "torch/job.h"

#include "torch/waiting.h"

namespace multiworld {

host::Engine& Job::host() const {
  if (epoch_->runtime().isInherited()) {
    throw std::runtime_error("this Work belongs to the process that this one was forked from");
  }
  return epoch_->host();
}

bool Job::cancel() const {
  auto* const message = dynamic_cast<transport::Message*>(operation_.get());
  return message != nullptr && host().cancel(*message);
}

std::exception_ptr Job::conclude() {
  if (operation_->error()) {
    if (epoch_->fate().ended()) epoch_->markReported();
    return errorOf(*operation_);
  }
  if (needsUnpacking()) {
    std::call_once(unpacked_, [this] { staging_.unpack(); });
    concluded_ = true;
  }
  return nullptr;
}

void Job::startAfter(std::vector<std::shared_ptr<Job>> earlier) {
  const std::shared_ptr<Job> last = earlier.back();  // Collectives end in order.
  last->postWhenDone(this, [self = shared_from_this(), earlier = std::move(earlier)] {
    try {
      for (const auto& job : earlier) job->conclude();
      self->staging_.repack();
    } catch (const std::exception& error) {
      const int rank = self->epoch_->rank();
      return self->epoch_->revoke(
          {Cause::kAborted, {rank}, concat("rank ", rank, " failed: ", error.what())});
    }
    self->host().release(*self->operation_);
  });
}

void Job::postWhenDone(Callbacks::Strand strand, Callbacks::Task task) const {
  operation_->whenDone(
      [&callbacks = epoch_->runtime().callbacks, strand, task = std::move(task)]() mutable {
        callbacks.post(strand, std::exchange(task, nullptr));
      });
}

void Job::follow(std::function<void()> then) {
  followed_ = true;
  // A world's callbacks keep their order. But a callback may wait for work that it has started
  // itself, as PowerSGD's do, so what follows such work must not queue behind that callback.
  const Callbacks::Strand strand =
      Callbacks::isCurrentThread() ? static_cast<void*>(this) : static_cast<void*>(&host());
  postWhenDone(strand, [self = shared_from_this(), then = std::move(then)] {
    self->conclude();
    if (then) then();
  });
}

void Job::abandon() {
  if (!operation_->done() && !followed_ && !epoch_->runtime().isInherited()) follow();
}

}  // namespace multiworld
