#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace multiworld::control {

// Something that a member's program is waiting for.
struct Wait {
  // A member shows at most one wait of each kind. The values are part of the wire protocol.
  enum class Kind : uint8_t {
    kCollective,
    kTransfer,    // A thread is blocked on a send or a receive.
    kBackground,  // Only a future or an event loop waits for one, so the program may be running.
    kDevice,
    kRegroup,
    kCount,
  };

  Kind kind{};
  std::function<std::string()> describe{};  // It owns what it reads, and takes no lock.
  uint64_t sequence = 0;                    // See Operation::sequence.
  std::vector<int> peers{};                 // Those that the wait is known to depend on.
  Time since{};
  Time expiry = kNever;  // The wait is over by then, unless it is shown again.
};

// What one member is waiting for in one epoch, and how long it has waited for each rank.
//
// The engines write it once a wait has become slow, and the control thread reads it. Any thread may
// call any method, under any lock: its own lock is held only to copy or add a few values.
class WaitLog {
 public:
  struct Share {
    int rank = 0;
    double fraction = 0;
  };

  // Notes that the program has started an operation. It takes no lock, and a few nanoseconds.
  void onCall() { lastActive_.store(coarseNow(), std::memory_order_relaxed); }

  // When the program last started an operation, or a wait ended.
  Time lastActive() const { return lastActive_.load(std::memory_order_relaxed); }

  void show(Wait wait);
  void clear(Wait::Kind kind);
  std::vector<Wait> current(Time now) const;

  // Adds the time from `start` to `end` to the waits for `rank`. Time that has been charged to that
  // rank already is not counted again. Unless `isBlocking`, it counts in totals() alone.
  void charge(int rank, Time start, Time end, bool isBlocking = true);

  std::map<int, Duration> totals() const;

  // The `limit` ranks for which this member has lately spent the largest part of its time waiting.
  std::vector<Share> recentShares(Time now, size_t limit) const;

 private:
  struct Account {
    Duration total{};
    Time chargedUntil{};
    double recent = 0;  // The fraction of time up to `chargedUntil`, weighted exponentially.
  };

  const Time start_ = Clock::now();
  std::atomic<Time> lastActive_ = start_;

  mutable std::mutex mutex_;  // Guards the fields below.
  std::array<std::optional<Wait>, static_cast<size_t>(Wait::Kind::kCount)> waits_;
  std::map<int, Account> accounts_;
};

}  // namespace multiworld::control
