#pragma once

#include <cstdint>
#include <optional>

#include "control/session.h"
#include "nccl/task.h"

namespace multiworld::nccl {

// Rank `rank` called collective number `collective` this long after its successor in the ring.
struct Lateness {
  uint64_t collective = 0;
  int64_t rank = 0;
  int64_t nanoseconds = 0;
};

// Follows the NCCL engine's waits, and writes them to the session's WaitLog.
//
// A kernel cannot tell whom it waits for, but a call signature that comes late can. Only the next
// rank in the ring gets a collective's signature, so the greatest Lateness travels on with the
// Verifier's counts, which reach every rank before the collective is done there.
//
// Guarded by the Verifier's lock. `since` is when the Verifier took up a task.
class WaitTracker {
 public:
  explicit WaitTracker(control::Session& session) : session_(session) {}

  // `peer`'s signature has arrived, for a transfer or else for the collective numbered
  // `collective`.
  void onSignature(const Task& task, Time since, int peer, bool isTransfer, uint64_t collective);

  const Lateness& lateness() const { return lateness_; }
  void merge(const Lateness& lateness);

  // Every collective up to number `collective` is done. The last belongs to the task of `since`.
  void onCollectivesDone(uint64_t collective, Time since);

  // `task` is the oldest that the program depends on, or null if there is none.
  void setOldest(const Task* task, Time since);

  // The epoch has ended. The wait that is shown is charged to the culprits.
  void onEnd();

 private:
  control::Session& session_;
  Lateness lateness_;
  uint64_t collectivesDone_ = 0;
  std::optional<uint64_t> shown_;  // The position of the task that the log shows.
  Time shownSince_{};
};

}  // namespace multiworld::nccl
