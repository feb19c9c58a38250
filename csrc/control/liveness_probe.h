#pragma once

#include <string>
#include <vector>

#include "control/local_member.h"

namespace multiworld::control {

// Finds out whether any member of a view is still in its seat, by dialing them.
class Census {
 public:
  enum class Finding : uint8_t { kAllGone, kNoAnswer, kAlive };

  // It keeps what it needs of `seat`, and may outlive it.
  explicit Census(const Seat& seat)
      : loop_(seat.plane().loop),
        hello_(seat.hello(net::Purpose::kJoin, 0, 0)),
        key_(seat.key()),
        patience_(seat.heartbeatTimeout()) {}

  // Blocks, so it is for disposable threads. Throws JoinError if a member has another secret or an
  // incompatible release.
  Finding take(const View& view) const;

 private:
  EventLoop& loop_;
  const net::Hello hello_;
  const net::Key key_;
  const Duration patience_;
};

}  // namespace multiworld::control
