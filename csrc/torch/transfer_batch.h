#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "torch/job.h"

namespace multiworld {

// The sends and receives of CPU tensors in one batch. They start together, once all are known, so
// that a send carries what its tensor held before any receive of the batch, and so that a batch
// with a bad call sends nothing. Any thread may use it.
class TransferBatch {
 public:
  explicit TransferBatch(Duration timeout) : timeout_(timeout) {}
  TransferBatch(TransferBatch&&) = delete;

  // Fails what has not started.
  ~TransferBatch();

  // `job` holds a message that has not been posted.
  void add(std::shared_ptr<Job> job);

  // Posts the messages added so far. Throws std::invalid_argument, and posts none, if two receives
  // overlap.
  void start();

  // For a collective that starts before the messages do. Sends get a copy of what it would
  // overwrite. Throws std::invalid_argument if it shares memory with a receive.
  void separateFrom(const Staging& collective);

 private:
  void resolveConflicts(const Staging* collective);

  const Duration timeout_;
  std::mutex mutex_;  // Guards waiting_.
  std::vector<std::shared_ptr<Job>> waiting_;
};

}  // namespace multiworld
