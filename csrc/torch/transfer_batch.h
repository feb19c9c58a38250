#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "torch/job.h"

namespace multiworld {

// The sends and receives of CPU tensors in one batch. They start together, once all are known, so
// that a send carries what its tensor held before any receive of the batch, and so that a batch
// with a bad call sends nothing. Any thread may use it.
class TransferBatch : public std::enable_shared_from_this<TransferBatch> {
 public:
  TransferBatch() = default;
  TransferBatch(TransferBatch&&) = delete;

  // Fails the transfers that have not started.
  ~TransferBatch();

  // `job` is a held transfer.
  void add(std::shared_ptr<Job> job);

  // Starts the transfers added so far. Throws std::invalid_argument, and starts none, if two
  // receives overlap.
  void start();

  // Called for a collective that starts before the transfers do. A send gets a copy of any memory
  // that the collective would overwrite. Throws std::invalid_argument if it shares memory with a
  // receive.
  void separateFrom(const Staging& collective);

 private:
  void resolveConflicts(const Staging* collective);

  std::mutex mutex_;  // Guards waiting_.
  std::vector<std::shared_ptr<Job>> waiting_;
};

}  // namespace multiworld
