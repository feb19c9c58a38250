#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "nccl/members.h"
#include "nccl/settings.h"

namespace multiworld::nccl {

// An NCCL communicator that another thread can abort at any moment.
//
// NCCL admits one thread at a time, and ncclCommAbort frees the handle. But inside an NCCL group
// that call only raises the abort flag, which ends kernels and waits for peers, and the group's end
// does the freeing. So the flag can rise while a thread is stuck inside NCCL, and the handle is
// freed once that thread has left. The lock is never held across a call that can wait for CUDA or a
// peer, since the abort needs it.
//
// One thread at a time may call open() or launch(), with the world's device current. Any thread may
// call the rest.
class Communicator {
 public:
  Communicator(const Members& members, const Settings& settings)
      : members_(members), settings_(settings) {}

  // Both wait for whatever connections NCCL has to make. They return NCCL's error, if any. After
  // close() they fail without calling NCCL.
  std::optional<std::string> open(const UniqueId& id);
  std::optional<std::string> launch(const Kernel& kernel, StreamHandle stream);

  // An error that NCCL's own threads have met. It does not wait for a thread that is inside NCCL.
  std::optional<std::string> pollError();

  void close() { closed_ = true; }
  bool isClosed() const { return closed_; }

  // Raises the abort flag, unless a thread is inside NCCL and `force` is false. Call it after
  // close(), inside a group, until it returns true. End that group only when open() and launch()
  // have returned.
  bool tryAbort(bool force);

 private:
  std::optional<std::string> inGroup(const auto& calls);

  const Nccl& nccl_ = Nccl::get();
  const Members& members_;
  const Settings& settings_;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;             // Guards the rest.
  CommHandle handle_ = nullptr;  // Only open() writes it.
  bool inUse_ = false;           // A thread is in open() or launch().
  bool aborted_ = false;
};

}  // namespace multiworld::nccl
