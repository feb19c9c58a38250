#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "nccl/api.h"

namespace multiworld::nccl {

// One engine's private streams, and its events. Torch's pooled streams will not do: two worlds
// could be given the same one, and a stuck world would then hold up the other.
//
// Any thread whose current device is this one may use it. The methods throw std::runtime_error.
class Streams : public std::enable_shared_from_this<Streams> {
 public:
  // A point in a stream. Any thread may drop it, since that makes no CUDA call. Null stands for a
  // point that has been passed.
  using Event = std::shared_ptr<void>;

  explicit Streams(int device);

  int device() const { return device_; }

  // The stream of NCCL's kernels.
  StreamHandle main() const { return main_; }

  Event mark(StreamHandle stream);

  // Returns false, and does nothing, after close().
  bool makeWait(StreamHandle stream, const Event& event);
  bool hasPassed(const Event& event);

  // A second stream, for waiting on the task at `position` without waiting on those behind it. It
  // is the caller's alone for as long as the result is held, and null after close().
  std::shared_ptr<void> relay(uint64_t position);

  // Waits for the main stream to drain, and frees everything. All events count as passed
  // afterwards.
  void close();

 private:
  StreamHandle createStream() const;
  EventHandle takeEvent();

  const Cuda& cuda_ = Cuda::get();
  const int device_;
  const StreamHandle main_;  // NOLINT(misc-misplaced-const)

  std::shared_mutex open_;  // Shared while a handle is in use. Guards closed_.
  bool closed_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::shared_ptr<void> relay_;
  uint64_t relayed_ = 0;  // The latest position that relay_ waits for.
  std::vector<EventHandle> events_;
  std::vector<EventHandle> spare_;
};

// Throws std::invalid_argument if `stream` is being captured into a CUDA graph.
void refuseCapture(StreamHandle stream);

}  // namespace multiworld::nccl
