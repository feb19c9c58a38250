#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

#include "nccl/task.h"

namespace multiworld::nccl {

// A nonblocking NCCL communicator. Any thread whose current device is the world's may use it.
//
// NCCL admits one thread at a time, polling included, and its abort frees the handle; the lock sees
// to both. No CUDA call of ours is made under it: one can wait for a kernel that only the abort
// would release.
class Communicator {
 public:
  enum class State : uint8_t {
    kAbsent,  // open() has not returned.
    kBusy,    // NCCL is still connecting, or has yet to put the last kernel on the stream.
    kReady,
    kFailed,  // For good.
    kClosed,
  };

  explicit Communicator(collectives::Team team) : team_(team) {}

  void open(const UniqueId& id);
  State poll();
  bool isClosed() const { return state_ == State::kClosed; }

  // Does nothing, and returns false, unless the state is kReady.
  bool launch(const Task& task, StreamHandle stream);

  // What NCCL said, once poll() has returned kFailed.
  const std::string& error() const { return error_; }

  // Ends this communicator's kernels, over garbage, and frees it. Other calls see kClosed at once,
  // but this one can block for as long as any other kernel runs on the device.
  //
  // The calling thread needs no device yet. `selectDevice` is called once the kernels have been
  // told to end, because any CUDA call may wait for a thread that waits for them. It must not
  // throw.
  void abort(const std::function<void()>& selectDevice);

 private:
  void note(Result result);

  const Nccl& nccl_ = Nccl::get();
  const collectives::Team team_;
  std::atomic<State> state_ = State::kAbsent;  // Changed under the lock.

  std::mutex mutex_;  // Guards the rest.
  CommHandle handle_ = nullptr;
  bool hasLaunched_ = false;
  std::string error_;
};

}  // namespace multiworld::nccl
