#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "torch/job.h"

namespace multiworld {

// Starts a backend's host collectives so that each sees what the earlier ones write, as it would on
// a stream. A DeviceEngine does this itself, from SubmitOptions::extents.
//
// The host engine runs collectives in order, which is enough for tensors that are used in place.
// But a packed input is read at the call, and a packed output is written after the operation. Where
// that matters, the later collective is held and then packed again. Any thread may use this class.
class Sequencer {
 public:
  // Call this before a request's tensors are packed, not after. start() must still see any job that
  // finishes during the packing, since the packed copy may then lack that job's result.
  void forgetFinished();

  std::shared_ptr<Job> start(const std::shared_ptr<Epoch>& epoch, std::shared_ptr<Engine> engine,
                             StagedRequest& request, SubmitOptions options);

  // Whether a collective may have yet to unpack an output. If none has, a collective that packs
  // nothing may start without start(), and must then be passed to add().
  bool hasUnpackers() const { return unpackers_ > 0; }
  void add(const std::shared_ptr<Job>& job);

 private:
  struct Entry {
    std::weak_ptr<Job> job;
    bool unpacks;
  };

  std::mutex mutex_;  // Guards the rest. No tensor is released under it.
  std::deque<Entry> writers_;
  std::atomic<size_t> unpackers_ = 0;  // May be read without the lock.
};

}  // namespace multiworld
