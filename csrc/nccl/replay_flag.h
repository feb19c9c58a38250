#pragma once

#include <cstdint>

#include "nccl/streams.h"

namespace multiworld::nccl {

// Detects the replay of a CUDA graph that contains an epoch's kernels.
//
// A graph can outlive its epoch. Its NCCL kernels then return at once, leave garbage in their
// outputs and report no error. So each captured operation also captures a write to this flag, which
// is in pinned memory. The memory is never freed, since a graph may be replayed at any later time.
// The methods need the device to be current.
class ReplayFlag {
 public:
  ReplayFlag(int device, uint64_t epoch) : device_(device), epoch_(epoch) {
    const RelaxedCaptureMode relaxed;
    cuda_.check(cuda_.cudaHostAlloc(&byte_, 1, 0), "allocate pinned memory");
  }

  uint64_t epoch() const { return epoch_; }

  // Adds a node that sets the flag to the graph that `stream` is capturing.
  void capture(StreamHandle stream) const { write(1, stream); }

  // Clears the flag after the work that is now on `stream`, so that earlier replays do not count.
  void reset(StreamHandle stream) {
    write(0, stream);
    reset_ = recordEvent(device_, stream);
  }

  // Whether a replay has run since the last reset().
  bool isSet() const {
    return reset_ && isEventComplete(reset_) && *static_cast<const volatile char*>(byte_) != 0;
  }

 private:
  void write(int value, StreamHandle stream) const {
    cuda_.check(cuda_.cudaMemsetAsync(byte_, value, 1, stream), "write to pinned memory");
  }

  const Cuda& cuda_ = Cuda::get();
  int device_;
  uint64_t epoch_;
  void* byte_ = nullptr;
  Event reset_;
};

}  // namespace multiworld::nccl
