#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "torch/job.h"
#include "torch/requests.h"

namespace multiworld {

// Starts a backend's host collectives so that each sees what earlier ones write, as on a stream.
//
// The engine runs them in order, which is enough for tensors that are used where they lie. But a
// packed input is read at the call, and a packed output is written after the operation. Where that
// matters, the later collective is held back and packed again. Any thread may use it.
class Sequencer {
 public:
  // Call it before the tensors of a request are staged.
  void forgetFinished();

  std::shared_ptr<Job> start(const std::shared_ptr<Epoch>& epoch, Request request,
                             Duration timeout);

 private:
  struct Entry {
    std::weak_ptr<Job> job;
    bool unpacks;
  };

  std::mutex mutex_;  // Guards the rest. No tensor is released under it.
  std::deque<Entry> writers_;
  size_t unpackers_ = 0;
};

}  // namespace multiworld
