#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/timing.h"

namespace multiworld {

// Measures how long one peer process has been silent, for all the worlds shared with it.
//
// Only time in which this process was running counts. So after a job is suspended as a whole, or
// this process alone freezes, it does not blame peers for heartbeats that it could not have read.
class FailureDetector {
 public:
  explicit FailureDetector(Time now) : lastHeard_(now) {}

  // Adds the heartbeat timeout of one world. The shortest determines the heartbeat interval.
  // Returns whether this one is the new shortest, and then check() is due at once.
  bool addTimeout(Duration timeout, Time now) {
    if (timeout >= shortestTimeout_) return false;
    shortestTimeout_ = timeout;
    lastHeard_ = now;  // Restart the count: the peer was on a longer interval until now.
    return true;
  }

  // How often the peer must send something.
  Duration interval() const { return shortestTimeout_ / kHeartbeatsPerTimeout; }

  void onHeartbeat(Time now) { lastHeard_ = now; }

  // Whether a heartbeat should have come by now. If not, check() would find no silence.
  bool isOverdue(Time now) const { return now - lastHeard_ > interval(); }

  // Returns how long the peer has certainly been silent. That excludes one interval, since the peer
  // may have run for so long after its last message. Call this again at nextCheck().
  Duration check(Time now) {
    const bool wasPaused = now > later(nextCheck_, interval());
    if (wasPaused) lastHeard_ = std::min(now, lastHeard_ + (now - nextCheck_));
    const Time due = later(later(lastHeard_, interval()), shortestTimeout_);
    nextCheck_ = later(now, interval());
    if (due > now) nextCheck_ = std::min(nextCheck_, due);
    return now - lastHeard_ - interval();
  }

  Time nextCheck() const { return nextCheck_; }

 private:
  Duration shortestTimeout_ = kForever;
  Time lastHeard_;
  Time nextCheck_ = kNever;
};

}  // namespace multiworld
