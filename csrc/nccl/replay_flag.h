#pragma once

#include <cstdint>

#include "nccl/streams.h"

namespace multiworld::nccl {

// Tells whether a CUDA graph that holds an epoch's kernels has been replayed.
//
// A graph outlives its epoch, and its kernels then end at once, over garbage and without an error.
// So each captured operation also sets this flag, which is in pinned memory. That memory is never
// freed, since the graph may outlive everything else. The methods need the device to be current.
class ReplayFlag {
 public:
  ReplayFlag(int device, uint64_t epoch) : device_(device), epoch_(epoch) {
    const RelaxedCaptureMode relaxed;
    cuda_.check(cuda_.cudaHostAlloc(&byte_, 1, 0), "allocate pinned memory");
  }

  uint64_t epoch() const { return epoch_; }

  // Makes every replay of the graph that `stream` is being captured into set the flag.
  void capture(StreamHandle stream) const { write(1, stream); }

  // Forgets the replays that are on `stream` so far.
  void reset(StreamHandle stream) {
    write(0, stream);
    reset_ = recordEvent(device_, stream);
  }

  // Whether a replay has run since the last reset().
  bool isSet() const {
    return reset_ && hasPassed(reset_) && *static_cast<const volatile char*>(byte_) != 0;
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
