#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/error.h"

namespace multiworld::control {

// Whether an epoch has ended, and which members have left it. Any thread may read this without a
// lock. Only the epoch's Session writes it.
class EpochStatus {
 public:
  using Error = std::shared_ptr<const BrokenWorld>;

  explicit EpochStatus(int size) : departed_(size) {}

  // Whether the epoch has been revoked, or this member has left it. Once true, it stays true.
  bool ended() const { return ended_.load(); }

  // The error that pending and future operations fail with. Null until ended().
  Error endError() const { return ended() ? error_ : nullptr; }

  // The error that revoked the epoch. Null if the epoch is live, or if this member left it first.
  Error revokeError() const { return ended() && revoked_ ? error_ : nullptr; }

  // When the epoch ended. Valid once ended().
  Time endTime() const { return endTime_; }

  // The number of newcomers that wait for admission, as far as gossip has reported.
  int waiting() const { return waiting_.load(); }

  bool hasLeft(int rank) const { return departed_[rank].load(); }

  std::vector<int> departed() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(departed_); ++rank) {
      if (hasLeft(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  friend class Session;

  void end(BrokenWorld error, bool revoked) {
    if (ended()) return;
    error_ = std::make_shared<const BrokenWorld>(std::move(error));
    revoked_ = revoked;
    endTime_ = Clock::now();
    ended_ = true;
  }

  std::vector<std::atomic<bool>> departed_;
  std::atomic<int> waiting_ = 0;
  Error error_;  // This and the next two are written before ended_, and read only after it.
  bool revoked_ = false;
  Time endTime_;
  std::atomic<bool> ended_ = false;
};

}  // namespace multiworld::control
