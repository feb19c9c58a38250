#pragma once

// CUDA streams and events. Except where noted, the calling thread's current device must be the one
// that they belong to. The functions throw std::runtime_error.

#include <cstdint>
#include <memory>
#include <mutex>

#include "nccl/api.h"

namespace multiworld::nccl {

// A private stream, destroyed with its last owner; CUDA still runs the work that is on it. Torch's
// pooled streams will not do: two worlds could get the same one, and hold each other up.
using Stream = std::shared_ptr<void>;

Stream createStream(bool highPriority = false);

// A point in a stream. Events come from a pool and return to it, so any thread may drop one without
// a CUDA call. Null stands for a point that has been passed.
using Event = std::shared_ptr<void>;

Event recordEvent(int device, StreamHandle stream, bool timed = false);
void makeWait(StreamHandle stream, const Event& event);
bool hasPassed(const Event& event);
void sleepUntilPassed(const Event& event);

// Both events must be timed, and have passed.
float millisecondsBetween(const Event& start, const Event& end);

// Whether `stream` is being captured into a CUDA graph.
bool isCapturing(StreamHandle stream);

// While any thread captures a graph, CUDA by default forbids queries and allocations on the others,
// and spoils the capture if they try. This lifts that rule for the calling thread.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { Cuda::get().cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(RelaxedCaptureMode&&) = delete;
  ~RelaxedCaptureMode() { Cuda::get().cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCudaCaptureModeRelaxed;
};

// A second stream beside a communicator's own, for waiting on one of its kernels without waiting on
// those behind that one. Any thread may use it.
class SideStream {
 public:
  // For the kernel at `position`. The stream is the caller's alone for as long as it is held.
  Stream borrow(uint64_t position);

  // Frees the stream. Later calls get a new one each.
  void close();

 private:
  std::mutex mutex_;  // Guards the rest.
  Stream stream_;
  uint64_t position_ = 0;  // The latest that stream_ waits for.
  bool closed_ = false;
};

}  // namespace multiworld::nccl
