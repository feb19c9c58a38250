#include "torch/nccl_job.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>

namespace multiworld {

NcclJob::NcclJob(std::shared_ptr<Epoch> epoch, std::shared_ptr<nccl::Engine> engine,
                 NcclBatch batch, Duration timeout)
    : epoch_(std::move(epoch)),
      engine_(std::move(engine)),
      origin_(gpu::Stream::current(device())),
      needsUnpacking_(std::ranges::any_of(batch.stagings, &Staging::needsUnpacking)),
      task_(engine_->submit(std::move(batch.entries), origin_.handle, timeout)),
      stagings_(std::move(batch.stagings)) {}

nccl::Engine& NcclJob::engine() const {
  if (epoch_->runtime().isInherited()) {
    throw std::runtime_error("this Work belongs to the process that this one was forked from");
  }
  return *engine_;
}

bool NcclJob::mustPrecede(const NcclBatch& later) {
  const auto isCollective = [](const nccl::Entry& entry) {
    return std::holds_alternative<nccl::Collective>(entry);
  };
  if (task_->collectiveCount == 0 || std::ranges::none_of(later.entries, isCollective))
    return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(stagings_, [&later](const Staging& own) {
    return std::ranges::any_of(later.stagings,
                               [&own](const Staging& other) { return other.mustFollow(own); });
  });
}

bool NcclJob::poll() {
  if (task_->done() && (!needsUnpacking_ || task_->error())) return true;
  nccl::Engine& engine = this->engine();
  const gpu::DeviceScope scope(device());
  if (!engine.poll(*task_)) return false;
  if (!needsUnpacking_ || task_->error()) return true;
  unpack();
  return engine.streams().hasPassed(unpacked_);
}

void NcclJob::awaitVerdict(const Patience& patience) {
  patience.await([this](Time until) { return nccl::pollUntil(until, [this] { return poll(); }); });
}

void NcclJob::awaitLaunch() {
  nccl::Engine& engine = this->engine();
  task_->committed = true;
  if (!task_->launched.done()) {
    Patience().await([&](Time until) {
      const gpu::DeviceScope scope(device());
      return engine.awaitLaunch(*task_, until);
    });
  }
  if (epoch_->fate().ended()) awaitVerdict(Patience());
}

// On the stream of the call, which owns the copies, so they may be freed right afterwards.
void NcclJob::unpack() {
  std::call_once(unpacking_, [this] {
    const c10::StreamGuard guard(origin_.torch);
    engine_->streams().makeWait(origin_.handle, task_->end);
    for (const Staging& staging : stagings_) staging.unpack();
    unpacked_ = engine_->streams().mark(origin_.handle);
  });
}

// After a failure too: the dying kernel may still write, and the user may reuse the tensors.
void NcclJob::order(const gpu::Stream& stream) {
  nccl::refuseCapture(stream.handle);
  if (needsUnpacking_ && !error()) {
    unpack();
    // The engine's events end with it, but the copies are on a stream of the user's.
    if (!engine_->streams().makeWait(stream.handle, unpacked_)) stream.waitFor(origin_);
  } else if (!task_->released.done()) {
    engine_->streams().makeWait(stream.handle, task_->end);
  }
}

void NcclJob::orderCurrentStream() {
  const gpu::DeviceScope scope(device());
  const gpu::Stream stream = gpu::Stream::current(device());
  order(stream);
  // A launch that an abort cut short may have its kernel behind its end event.
  if (needsUnpacking_ || stream.torch != origin_.torch || epoch_->fate().ended()) return;
  std::vector<Staging> released;
  const std::lock_guard lock(mutex_);
  released.swap(stagings_);
}

// A future records its event on the current stream. The world's own will not do: by now it may hold
// later operations, which could be waiting for whoever waits for this future.
void NcclJob::complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs) {
  const gpu::DeviceScope scope(device());
  const std::shared_ptr<void> relay = engine_->streams().relay(task_->position);
  const gpu::Stream stream =
      relay ? gpu::Stream::adopt(device(), relay.get()) : gpu::Stream::current(device());
  order(stream);
  const c10::StreamGuard guard(stream.torch);
  future.markCompleted(outputs);
}

void NcclJob::after(Operation& step, std::function<void()> then) {
  // Strands as in Job::follow.
  const Callbacks::Strand strand =
      Callbacks::isCurrentThread() ? static_cast<void*>(this) : static_cast<void*>(&engine());
  Callbacks::Task task = [self = shared_from_this(), then = std::move(then)]() mutable {
    // What `then` holds goes inside the scope: torch 2.11 frees a future's events by switching
    // devices and back, which would make a context on this thread's device 0.
    const gpu::DeviceScope scope(self->device());
    std::exchange(then, nullptr)();
  };
  step.whenDone(
      [&callbacks = epoch_->runtime().callbacks, strand, task = std::move(task)]() mutable {
        callbacks.post(strand, std::exchange(task, nullptr));
      });
}

void NcclJob::afterVerdict(std::function<void()> then) {
  after(*task_, [this, then = std::move(then)] {
    if (needsUnpacking_ && !task_->error()) unpack();
    then();
  });
}

void NcclJob::abandon() {
  if (task_->released.done() || epoch_->runtime().isInherited()) return;
  std::unique_lock lock(mutex_);
  if (stagings_.empty()) return;
  lock.unlock();
  after(task_->released, [] {});
}

}  // namespace multiworld
