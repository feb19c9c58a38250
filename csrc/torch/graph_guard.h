#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "nccl/replay_flag.h"
#include "world/epoch.h"

namespace multiworld {

// Detects the replay of a CUDA graph from an earlier epoch, whose garbage output would otherwise
// look like a valid result. Any thread may use it, with the world's device current.
class GraphGuard {
 public:
  // Called when an operation of `epoch` is being captured on `stream`.
  void onCapture(const Epoch& epoch, int device, nccl::StreamHandle stream);

  // Called when `epoch` is first used. Replays already queued on `stream` count as earlier epochs'
  // work.
  void onEpoch(const Epoch& epoch, nccl::StreamHandle stream);

  // Revokes `epoch` if a graph from an earlier epoch has been replayed during it.
  void check(const Epoch& epoch);

  bool hasGraphs() const { return hasGraphs_; }

 private:
  std::atomic<bool> hasGraphs_ = false;
  std::mutex mutex_;  // Guards flags_.
  std::list<nccl::ReplayFlag> flags_;
};

}  // namespace multiworld
