#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "nccl/members.h"
#include "nccl/settings.h"
#include "nccl/task.h"

namespace multiworld::nccl {

// An NCCL communicator that another thread can abort at any time.
//
// NCCL allows one thread at a time on a communicator, and ncclCommAbort frees the handle. Inside an
// NCCL group, however, ncclCommAbort only sets the abort flag, and ncclGroupEnd does the freeing.
// The flag ends running kernels and any wait for a peer. So we set the flag while a thread may be
// blocked inside NCCL, and free the handle after that thread has returned. The abort needs mutex_,
// which is therefore never held across a call that can block on CUDA or on a peer.
//
// One thread at a time may call init() or launch(), with the world's device current. Any thread may
// call the other methods.
class Communicator {
 public:
  Communicator(const Members& members, const Settings& settings)
      : members_(members), settings_(settings) {}

  // init() and launch() block while NCCL sets up the connections that it needs, and return NCCL's
  // error, if any. After close() they fail without calling NCCL.
  std::optional<std::string> init(const UniqueId& id);
  std::optional<std::string> launch(const Kernel& kernel, StreamHandle stream);

  // Returns the communicator's async error, if any. Skips the check while a thread is inside NCCL.
  std::optional<std::string> pollError();

  void close() { closed_ = true; }
  bool isClosed() const { return closed_; }

  // Sets the abort flag and returns true, unless a thread is inside NCCL and `force` is false. Call
  // it after close(), inside an NCCL group, until it returns true. End that group only after init()
  // and launch() have returned.
  bool tryAbort(bool force);

 private:
  std::optional<std::string> inGroup(const auto& calls);

  const Nccl& nccl_ = Nccl::get();
  const Members& members_;
  const Settings& settings_;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;             // Guards the fields below.
  CommHandle handle_ = nullptr;  // Only init() writes it.
  bool inUse_ = false;           // A thread is in init() or launch().
  bool aborted_ = false;
};

}  // namespace multiworld::nccl
