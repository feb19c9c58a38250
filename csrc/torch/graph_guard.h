#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "nccl/replay_flag.h"
#include "world/epoch.h"

namespace multiworld {

// Keeps a CUDA graph of an earlier epoch from passing its garbage off as a result of the current
// one. Any thread may use it, with the world's device current.
class GraphGuard {
 public:
  // An operation of `epoch` is being captured on `stream`.
  void onCapture(const Epoch& epoch, int device, nccl::StreamHandle stream);

  // `epoch` has started. What is on `stream` so far belongs to the epochs before.
  void onEpoch(const Epoch& epoch, nccl::StreamHandle stream);

  // Revokes `epoch` if a graph of an earlier one has been replayed during it.
  void check(const Epoch& epoch);

  bool hasGraphs() const { return hasGraphs_; }

 private:
  std::atomic<bool> hasGraphs_ = false;
  std::mutex mutex_;  // Guards flags_.
  std::list<nccl::ReplayFlag> flags_;
};

}  // namespace multiworld
