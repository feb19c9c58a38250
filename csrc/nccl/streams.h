#pragma once

// CUDA streams and events. Unless noted otherwise, their device must be the calling thread's
// current device. The functions throw std::runtime_error on a CUDA error.

#include <cstdint>
#include <memory>
#include <mutex>

#include "nccl/api.h"

namespace multiworld::nccl {

// A stream that is destroyed with its last owner. CUDA still runs the work that is queued on it.
// Torch's stream pool is not used, because two worlds could get the same stream and block each
// other.
using Stream = std::shared_ptr<void>;

Stream createStream(bool highPriority = false);

// A recorded event. Events are pooled, so any thread may drop one without a CUDA call. A null Event
// counts as complete.
using Event = std::shared_ptr<void>;

Event recordEvent(int device, StreamHandle stream, bool timed = false);
void streamWaitEvent(StreamHandle stream, const Event& event);
bool isEventComplete(const Event& event);
void synchronizeEvent(const Event& event);

// Both events must be timed and complete.
float millisecondsBetween(const Event& start, const Event& end);

// Whether `stream` is being captured into a CUDA graph.
bool isCapturing(StreamHandle stream);

// While any thread captures a graph, CUDA by default forbids queries and allocations on all other
// threads, and invalidates the capture if one occurs. This guard exempts the calling thread.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { Cuda::get().cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(RelaxedCaptureMode&&) = delete;
  ~RelaxedCaptureMode() { Cuda::get().cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCudaCaptureModeRelaxed;
};

// An extra stream per communicator, used to wait for one kernel without also waiting for later
// ones. Any thread may use it.
class SideStream {
 public:
  // Returns a stream for waiting on the task at `position`, which the caller has to itself while it
  // holds it. Creates a new stream if the cached one is in use or already waits for a later task.
  Stream acquire(uint64_t position);

  // Frees the cached stream. After this, every acquire() creates a new stream.
  void close();

 private:
  std::mutex mutex_;  // Guards the fields below.
  Stream stream_;
  uint64_t position_ = 0;  // The position of the latest task that stream_ waits for.
  bool closed_ = false;
};

}  // namespace multiworld::nccl
