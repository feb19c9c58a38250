// The methods of Job that order CUDA streams.

#include <c10/core/StreamGuard.h>

#include "torch/job.h"

namespace multiworld {

gpu::Stream Job::streamOf(StreamHandle handle) const {
  return handle == origin().handle ? origin() : gpu::Stream::fromExternal(device(), handle);
}

void Job::copyIn(size_t request, StreamHandle stream) {
  const c10::StreamGuard guard(streamOf(stream).torch);
  stagings_[request].repack();
}

void Job::copyOut(size_t request, StreamHandle stream) {
  const c10::StreamGuard guard(streamOf(stream).torch);
  stagings_[request].unpack();
}

void Job::awaitLaunch() {
  DeviceEngine& engine = deviceEngine();
  if (!engine.awaitLaunch(operation_, Time())) {
    Deadline().await([&](Time until) { return engine.awaitLaunch(operation_, until); });
  }
  if (epoch_->status().ended()) awaitResult(Deadline());
}

// A failed operation is fenced too: its aborted kernel may still write to tensors that the user is
// about to reuse.
void Job::fenceCurrentStream() {
  const gpu::Stream stream = gpu::Stream::current(device());
  const bool isOrigin = stream.torch == origin().torch;
  if (!isOrigin || !deviceEngine().runsOnCallersStream(*operation_)) {
    const c10::DeviceGuard onDevice(gpu::cuda(device()));
    deviceEngine().fence(*operation_, stream.handle);
  }
  conclude();

  // Torch's allocator gives freed memory to later work on the stream that allocated it. So, as in
  // torch's NCCL backend, a collective's tensors can go once the stream of the call waits for the
  // kernel. A transfer keeps its tensors until its kernel ends. So does a launch that an abort cut
  // short, since it may not have reached its stream yet.
  if (!isOrigin || hasTransfers_ || epoch_->status().ended()) return;
  c10::SmallVector<Staging, 1> released;
  const std::lock_guard lock(mutex_);
  released.swap(stagings_);
}

// A future records its event on the current stream, so that must be one that waits for the kernel.
bool Job::tryComplete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs) {
  hooks.withoutGil([this] { awaitLaunch(); });
  if (error()) {
    fenceCurrentStream();
    return false;
  }
  const c10::DeviceGuard onDevice(gpu::cuda(device()));
  const gpu::Stream current = gpu::Stream::current(device());
  const auto stream = deviceEngine().streamForFuture(*operation_, current.handle);
  deviceEngine().fence(*operation_, stream.get());
  conclude();
  const c10::StreamGuard guard(
      (stream.get() == current.handle ? current : streamOf(stream.get())).torch);
  future.markCompleted(outputs);
  return true;
}

float Job::elapsedMilliseconds() {
  if (const auto failure = error()) std::rethrow_exception(failure);
  const c10::DeviceGuard onDevice(gpu::cuda(device()));
  return deviceEngine().elapsedMilliseconds(*operation_);
}

}  // namespace multiworld
