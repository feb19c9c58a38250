#pragma once

#include <map>

#include "cuda/stream.h"

namespace virtual_gpu {

// Finds two pieces of work that touch the same bytes, one of them by writing, with nothing to order
// them. It judges at the launch, so the order in which the streams happen to run does not matter.
class RaceDetector {
 public:
  // Work in a capture is counted by `Stream::captured`, and the host never observes it.
  explicit RaceDetector(bool inCapture) : inCapture_(inCapture) {}

  // `work` has just been counted as the stream's latest.
  void add(const Stream& stream, const Work& work);
  void forget(const void* data, size_t bytes);

 private:
  struct Use {
    const Stream* stream = nullptr;
    uint64_t position = 0;
    const char* name = nullptr;
  };

  // The last write to a range of bytes, and each stream's last read since.
  struct History {
    Use write;
    std::vector<Use> reads;
  };

  // Each range ends where the next begins.
  using Ranges = std::map<uintptr_t, History>;

  Ranges::iterator splitAt(uintptr_t address);
  bool precedes(const Use& use, const Stream& stream) const;
  void check(const History& history, const Use& use, bool writes) const;

  const bool inCapture_;
  Ranges ranges_{{0, History()}};
};

// For all work outside captures. `state` guards it.
RaceDetector& races();

}  // namespace virtual_gpu
