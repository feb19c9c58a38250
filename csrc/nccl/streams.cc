#include "nccl/streams.h"

#include <stdexcept>
#include <utility>

namespace multiworld::nccl {

Streams::Streams(int device) : device_(device), main_(createStream()) {
  try {
    relay_ = {createStream(), cuda_.cudaStreamDestroy};
  } catch (...) {
    cuda_.cudaStreamDestroy(main_);
    throw;
  }
}

StreamHandle Streams::createStream() const {
  StreamHandle stream = nullptr;
  cuda_.check(cuda_.cudaStreamCreateWithFlags(&stream, kCudaStreamNonBlocking),
              "create a CUDA stream");
  return stream;
}

EventHandle Streams::takeEvent() {
  EventHandle event = nullptr;
  std::unique_lock lock(mutex_);
  if (!spare_.empty()) {
    event = spare_.back();
    spare_.pop_back();
    return event;
  }
  lock.unlock();
  cuda_.check(cuda_.cudaEventCreateWithFlags(&event, kCudaEventDisableTiming),
              "create a CUDA event");
  lock.lock();
  events_.push_back(event);
  return event;
}

// A stream that was told to wait for an event is not affected when that event is recorded again.
Streams::Event Streams::mark(StreamHandle stream) {
  const std::shared_lock open(open_);
  if (closed_) return nullptr;
  Event event(takeEvent(), [self = shared_from_this()](EventHandle handle) {
    const std::lock_guard lock(self->mutex_);
    self->spare_.push_back(handle);
  });
  cuda_.check(cuda_.cudaEventRecord(event.get(), stream), "record a CUDA event");
  return event;
}

bool Streams::makeWait(StreamHandle stream, const Event& event) {
  const std::shared_lock open(open_);
  if (closed_) return false;
  if (event) cuda_.check(cuda_.cudaStreamWaitEvent(stream, event.get(), 0), "order a CUDA stream");
  return true;
}

bool Streams::hasPassed(const Event& event) {
  const std::shared_lock open(open_);
  if (closed_ || !event) return true;
  // In a user thread's own mode, a query fails while any thread captures a graph, and spoils that.
  int mode = kCudaCaptureModeRelaxed;
  cuda_.cudaThreadExchangeStreamCaptureMode(&mode);
  const int status = cuda_.cudaEventQuery(event.get());
  cuda_.cudaThreadExchangeStreamCaptureMode(&mode);
  if (status == kCudaNotReady) {
    cuda_.cudaGetLastError();
    return false;
  }
  cuda_.check(status, "query a CUDA event");
  return true;
}

std::shared_ptr<void> Streams::relay(uint64_t position) {
  std::unique_lock lock(mutex_);
  if (!relay_ || (relay_.use_count() == 1 && position >= relayed_)) {
    relayed_ = position;
    return relay_;
  }
  lock.unlock();
  return {createStream(), cuda_.cudaStreamDestroy};  // Its work outlasts its destruction.
}

// Errors are ignored: after one, CUDA runs nothing more on this device.
void Streams::close() {
  cuda_.cudaStreamSynchronize(main_);
  std::unique_lock open(open_);
  if (std::exchange(closed_, true)) return;
  open.unlock();

  std::unique_lock lock(mutex_);
  const std::vector<EventHandle> events = std::exchange(events_, {});
  const std::shared_ptr<void> relay = std::move(relay_);
  lock.unlock();
  for (EventHandle event : events) cuda_.cudaEventDestroy(event);
  cuda_.cudaStreamDestroy(main_);
}

void refuseCapture(StreamHandle stream) {
  const Cuda& cuda = Cuda::get();
  int status = 0;
  cuda.check(cuda.cudaStreamIsCapturing(stream, &status), "ask whether CUDA is capturing");
  if (status == 0) return;
  throw std::invalid_argument(
      "a world's operations cannot be captured in a CUDA graph, because NCCL cannot abort a "
      "communicator while such a graph exists: call them, and wait for them, outside the capture");
}

}  // namespace multiworld::nccl
