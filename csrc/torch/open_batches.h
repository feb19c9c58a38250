#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "torch/transfer_batch.h"
#include "torch/work.h"

namespace multiworld {

// The calls that one thread has made since startCoalescing().
struct Batch {
  std::shared_ptr<Epoch> epoch;
  std::shared_ptr<TransferBatch> transfers;
  Work::Jobs hostJobs{};
  std::vector<StagedRequest> deviceRequests{};  // They are submitted together when the batch ends.
  std::vector<at::Tensor> outputs{};

  // If set, the batch takes no more calls and holds nothing else, and ending it fails with this.
  std::exception_ptr abandoned{};
};

// One backend's open batches. Each method acts on the batch of the calling thread. No other thread
// changes that batch, so using it needs no lock.
class OpenBatches {
 public:
  // Null if there is no batch that takes calls.
  Batch* find() {
    if (!hasAny_) return nullptr;
    const std::lock_guard lock(mutex_);
    const auto found = byThread_.find(std::this_thread::get_id());
    return found != byThread_.end() && !found->second.abandoned ? &found->second : nullptr;
  }

  // Returns an empty batch if there is none.
  Batch take() {
    const std::lock_guard lock(mutex_);
    auto entry = byThread_.extract(std::this_thread::get_id());
    hasAny_ = !byThread_.empty();
    return entry ? std::move(entry.mapped()) : Batch{};
  }

  void replace(Batch batch) {
    take();
    const std::lock_guard lock(mutex_);
    byThread_.emplace(std::this_thread::get_id(), std::move(batch));
    hasAny_ = true;
  }

 private:
  std::atomic<bool> hasAny_ = false;  // Changed under the lock.
  std::mutex mutex_;                  // Guards byThread_. No tensor is released under it.
  std::map<std::thread::id, Batch> byThread_;
};

}  // namespace multiworld
