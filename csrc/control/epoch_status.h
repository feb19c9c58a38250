#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/error.h"

namespace multiworld::control {

// What has become of an epoch and its members, for any thread to read without a lock. Only the
// epoch's Session writes it.
class EpochStatus {
 public:
  using Error = std::shared_ptr<const BrokenWorld>;

  explicit EpochStatus(int size) : departed_(size) {}

  // Whether the epoch is over here: revoked, or left by this member. It never turns back.
  bool ended() const { return ended_.load(); }

  // What pending and later operations fail with. Null until ended().
  Error ending() const { return ended() ? error_ : nullptr; }

  // The same, but null if this member left an epoch that was whole.
  Error breakage() const { return ended() && revoked_ ? error_ : nullptr; }

  // About how many newcomers wait to be admitted.
  int waiting() const { return waiting_.load(); }

  bool hasLeft(int rank) const { return departed_[rank].load(); }

  std::vector<int> departed() const {
    std::vector<int> ranks;
    int rank = 0;
    for (const auto& hasLeft : departed_) {
      if (hasLeft) ranks.push_back(rank);
      ++rank;
    }
    return ranks;
  }

 private:
  friend class Session;

  void end(BrokenWorld error, bool revoked) {
    if (ended()) return;
    error_ = std::make_shared<const BrokenWorld>(std::move(error));
    revoked_ = revoked;
    ended_ = true;
  }

  std::vector<std::atomic<bool>> departed_;
  std::atomic<int> waiting_ = 0;
  Error error_;  // This and revoked_ are published by ended_.
  bool revoked_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace multiworld::control
