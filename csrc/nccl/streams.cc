#include "nccl/streams.h"

#include <map>
#include <utility>
#include <vector>

namespace multiworld::nccl {
namespace {

// Unused events for one device, either all timed or all untimed. Reuse is safe, because recording
// an event again does not affect an earlier cudaStreamWaitEvent on it.
class EventPool {
 public:
  static EventPool& of(int device, bool timed) {
    // The map and its mutex are never destroyed, since the engine's threads may outlive main().
    static auto& pools = *new std::map<std::pair<int, bool>, EventPool>;
    static auto& mutex = *new std::mutex;
    const std::lock_guard lock(mutex);
    return pools[{device, timed}];
  }

  EventHandle tryAcquire() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) return nullptr;
    EventHandle event = free_.back();
    free_.pop_back();
    return event;
  }

  void release(EventHandle event) {
    const std::lock_guard lock(mutex_);
    free_.push_back(event);
  }

 private:
  std::mutex mutex_;  // Guards free_.
  std::vector<EventHandle> free_;
};

}  // namespace

Stream createStream(bool highPriority) {
  const Cuda& cuda = Cuda::get();
  int lowest = 0;
  int highest = 0;
  cuda.check(cuda.cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read stream priorities");
  StreamHandle stream = nullptr;
  cuda.check(cuda.cudaStreamCreateWithPriority(&stream, kCudaStreamNonBlocking,
                                               highPriority ? highest : lowest),
             "create a CUDA stream");
  return {stream, cuda.cudaStreamDestroy};
}

Event recordEvent(int device, StreamHandle stream, bool timed) {
  const Cuda& cuda = Cuda::get();
  EventPool& pool = EventPool::of(device, timed);
  EventHandle handle = pool.tryAcquire();
  if (handle == nullptr) {
    const unsigned flags = kCudaEventBlockingSync | (timed ? 0 : kCudaEventDisableTiming);
    cuda.check(cuda.cudaEventCreateWithFlags(&handle, flags), "create a CUDA event");
  }
  Event event(handle, [&pool](EventHandle used) { pool.release(used); });
  cuda.check(cuda.cudaEventRecord(handle, stream), "record a CUDA event");
  return event;
}

void streamWaitEvent(StreamHandle stream, const Event& event) {
  if (!event) return;
  const Cuda& cuda = Cuda::get();
  cuda.check(cuda.cudaStreamWaitEvent(stream, event.get(), 0), "order a CUDA stream");
}

bool isEventComplete(const Event& event) {
  if (!event) return true;
  const Cuda& cuda = Cuda::get();
  const RelaxedCaptureMode relaxed;
  const int status = cuda.cudaEventQuery(event.get());
  if (status == kCudaNotReady) {
    cuda.cudaGetLastError();
    return false;
  }
  cuda.check(status, "query a CUDA event");
  return true;
}

void synchronizeEvent(const Event& event) {
  if (!event) return;
  const Cuda& cuda = Cuda::get();
  const RelaxedCaptureMode relaxed;
  cuda.check(cuda.cudaEventSynchronize(event.get()), "wait for a CUDA event");
}

float millisecondsBetween(const Event& start, const Event& end) {
  const Cuda& cuda = Cuda::get();
  const RelaxedCaptureMode relaxed;
  float elapsed = 0;
  cuda.check(cuda.cudaEventElapsedTime(&elapsed, start.get(), end.get()), "time a kernel");
  return elapsed;
}

bool isCapturing(StreamHandle stream) {
  const Cuda& cuda = Cuda::get();
  int status = 0;
  cuda.check(cuda.cudaStreamIsCapturing(stream, &status), "ask whether CUDA is capturing");
  return status != 0;
}

Stream SideStream::acquire(uint64_t position) {
  std::unique_lock lock(mutex_);
  if (stream_.use_count() == 1 && position >= position_) {
    position_ = position;
    return stream_;
  }
  lock.unlock();
  Stream fresh = createStream();
  lock.lock();
  if (!stream_ && !closed_) {
    stream_ = fresh;
    position_ = position;
  }
  return fresh;
}

void SideStream::close() {
  Stream released;  // Destroyed after the lock is released, since that calls CUDA.
  const std::lock_guard lock(mutex_);
  closed_ = true;
  released.swap(stream_);
}

}  // namespace multiworld::nccl
