#include "torch/nccl_job.h"

#include <c10/core/StreamGuard.h>

namespace multiworld {

NcclJob::NcclJob(std::shared_ptr<Epoch> epoch, std::shared_ptr<nccl::Engine> engine,
                 const gpu::Stream& origin, nccl::Submission request, std::vector<Staging> stagings)
    : epoch_(std::move(epoch)),
      engine_(std::move(engine)),
      origin_(origin),
      stagings_(std::move(stagings)),
      task_(submit(std::move(request))) {}

nccl::TaskPtr NcclJob::submit(nccl::Submission request) {
  for (const Staging& staging : stagings_) {
    for (const Access& access : staging.accesses()) request.extents.push_back(access.extent);
    if (staging.copiesInputs() || staging.needsUnpacking()) request.copier = this;
  }
  request.stream = origin_.handle;
  return engine_->submit(std::move(request));
}

gpu::Stream NcclJob::streamOf(nccl::StreamHandle handle) const {
  return handle == origin_.handle ? origin_ : gpu::Stream::adopt(device(), handle);
}

void NcclJob::copyIn(size_t entry, nccl::StreamHandle stream) {
  const c10::StreamGuard guard(streamOf(stream).torch);
  stagings_[entry].repack();
}

void NcclJob::copyOut(size_t entry, nccl::StreamHandle stream) {
  const c10::StreamGuard guard(streamOf(stream).torch);
  stagings_[entry].unpack();
}

nccl::Engine& NcclJob::engine() const {
  if (epoch_->runtime().isInherited()) {
    throw std::runtime_error("this Work belongs to the process that this one was forked from");
  }
  return *engine_;
}

std::exception_ptr NcclJob::error() const {
  if (!task_->done() || !task_->error()) return nullptr;
  epoch_->markReported();
  return errorOf(*task_);
}

void NcclJob::forbidResizing() {
  const std::lock_guard lock(mutex_);
  for (const Staging& staging : stagings_) guard_.protect(staging.accesses());
}

void NcclJob::allowResizing() {
  StorageGuard::Released released;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  released = guard_.release();
}

bool NcclJob::poll() {
  if (!task_->done()) {
    nccl::Engine& engine = this->engine();
    const gpu::DeviceScope scope(device());
    if (!engine.poll(*task_)) return false;
  }
  allowResizing();
  return true;
}

void NcclJob::awaitResult(const Deadline& deadline) {
  if (task_->done()) return;
  nccl::Engine& engine = this->engine();
  deadline.await([&](Time until) {
    const gpu::DeviceScope scope(device());
    return engine.wait(task_, until);
  });
}

void NcclJob::awaitLaunch() {
  nccl::Engine& engine = this->engine();
  task_->committed = true;
  if (!task_->launched.done()) {
    Deadline().await([&](Time until) { return engine.awaitLaunch(task_, until); });
  }
  if (epoch_->status().ended()) awaitResult(Deadline());
}

// After a failure too: the dying kernel may still write, and the user may reuse the tensors.
void NcclJob::order(const gpu::Stream& stream) {
  const bool capturing = nccl::isCapturing(stream.handle);
  if (capturing && !task_->request.captured) {
    throw std::invalid_argument(
        "a CUDA graph cannot wait for an operation from before its capture: wait for that first");
  }
  // Once its capture is over, a captured operation is only a part of the graph.
  if (capturing || !task_->request.captured) task_->order(stream.handle);
}

void NcclJob::orderCurrentStream() {
  const gpu::Stream stream = gpu::Stream::current(device());
  const bool isOrigin = stream.torch == origin_.torch;
  if (!isOrigin || task_->ready) {  // Otherwise the kernel is on this very stream.
    const gpu::DeviceScope scope(device());
    order(stream);
  }
  allowResizing();
  // A launch that an abort cut short may not have reached its stream yet.
  if (!isOrigin || task_->hasTransfers() || epoch_->status().ended()) return;
  std::vector<Staging> released;
  const std::lock_guard lock(mutex_);
  released.swap(stagings_);
}

// A future records its event on the current stream. The kernel's own will not do: by now it may
// hold later operations, which could be waiting for whoever waits for this future.
void NcclJob::complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs) {
  const gpu::DeviceScope scope(device());
  nccl::Stream side;
  gpu::Stream stream = gpu::Stream::current(device());
  if (task_->routed && task_->kernels.front().onStream) {
    const nccl::Kernel& kernel = task_->kernels.front();
    if (task_->request.captured) {
      // Another stream would join the capture, which then could not end.
      if (nccl::isCapturing(stream.handle)) stream = streamOf(kernel.stream);
    } else {
      side = task_->kernels.size() == 1 ? kernel.launcher.sideStream().borrow(task_->position)
                                        : nccl::createStream();
      stream = streamOf(side.get());
    }
  }
  order(stream);
  allowResizing();
  const c10::StreamGuard guard(stream.torch);
  future.markCompleted(outputs);
}

void NcclJob::after(Operation& step, std::function<void()> then) {
  // Strands as in Job::follow.
  const CallbackExecutor::Strand strand = CallbackExecutor::isCurrentThread()
                                              ? static_cast<void*>(this)
                                              : static_cast<void*>(&engine());
  CallbackExecutor::Task task = [self = shared_from_this(), then = std::move(then)]() mutable {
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

void NcclJob::afterResult(std::function<void()> then) {
  engine().expedite(*task_);
  after(*task_, [this, then = std::move(then)] {
    allowResizing();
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
