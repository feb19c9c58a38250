#pragma once

// What the imitations of NCCL and of torch's kernels need in order to put work on a stream.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/device.h"

namespace virtual_gpu {

struct Stream;

// A vector clock: for each stream, how many of its pieces of work come before.
using Clock = std::vector<std::pair<Stream*, uint64_t>>;

// A point in a stream, with the work of other streams that it follows.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Clock clock;
};

struct Access {
  const void* data;
  size_t bytes;
  bool writes;
};

struct Work {
  // For reports. The text must last as long as the process.
  const char* name;
  std::function<void()> run;
  std::vector<Access> accesses{};
  // A copy may touch any device's memory, and a kernel only its own device's or pinned memory.
  bool isKernel = false;
  // Work that shares this mark runs in the order of its launches, on whichever streams.
  std::shared_ptr<Mark> order{};
  // Called at the launch, or at every replay if the work was captured.
  std::function<void()> launched{};
};

// The null handle names the default stream of `device`.
Stream* streamOf(void* handle, int device);
int deviceOf(const Stream* stream);
bool isCapturing(const Stream* stream);

// Adds `work` to the stream, or to its graph during a capture.
Error launch(Stream* stream, Work work);

}  // namespace virtual_gpu
