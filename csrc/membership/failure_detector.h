#pragma once

#include <algorithm>

#include "base/clock.h"
#include "base/timing.h"

namespace multiworld {

// Measures the silence of one peer process, on behalf of all the worlds shared with it.
//
// Only time in which this process was itself running counts. A job that is suspended as a whole, or
// a member that wakes from a freeze, therefore accuses nobody for what it could not have heard.
class FailureDetector {
 public:
  explicit FailureDetector(Time now) : heard_(now) {}

  // A world that allows `timeout` of silence now relies on this detector.
  void require(Duration timeout, Time now) {
    if (timeout >= shortest_) return;
    shortest_ = timeout;
    heard_ = now;  // Until now the peer was allowed to beat more slowly.
  }

  // How often the peer must send something.
  Duration beat() const { return shortest_ / kHeartbeatsPerTimeout; }

  void heard(Time now) { heard_ = now; }

  // Returns how long the peer has certainly been silent: it may have run for a whole beat after its
  // last message. Call it again at nextCheck().
  Duration check(Time now) {
    if (now > later(next_, beat())) heard_ = std::min(now, heard_ + (now - next_));
    const Time due = later(later(heard_, beat()), shortest_);
    next_ = later(now, beat());
    if (due > now) next_ = std::min(next_, due);
    return now - heard_ - beat();
  }

  Time nextCheck() const { return next_; }

 private:
  Duration shortest_ = kForever;
  Time heard_;
  Time next_ = kNever;
};

}  // namespace multiworld
