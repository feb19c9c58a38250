#include "torch/graph_guard.h"

#include "base/text.h"

namespace multiworld {

void GraphGuard::onCapture(const Epoch& epoch, int device, nccl::StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  const uint64_t number = epoch.view().epoch;
  if (flags_.empty() || flags_.back().epoch() != number) flags_.emplace_back(device, number);
  flags_.back().capture(stream);
  hasGraphs_ = true;
}

void GraphGuard::onEpoch(const Epoch& epoch, nccl::StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  for (nccl::ReplayFlag& flag : flags_) {
    if (flag.epoch() < epoch.view().epoch) flag.reset(stream);
  }
}

void GraphGuard::check(const Epoch& epoch) {
  const std::lock_guard lock(mutex_);
  for (const nccl::ReplayFlag& flag : flags_) {
    if (flag.epoch() >= epoch.view().epoch || !flag.isSet()) continue;
    epoch.revoke({Cause::kAborted,
                  {epoch.rank()},
                  concat("rank ", epoch.rank(), " replayed a CUDA graph from epoch ", flag.epoch(),
                         ", whose operations no longer run. Capture it again after regroup()")});
  }
}

}  // namespace multiworld
