#pragma once

#include "control/local_member.h"

namespace multiworld::control {

// Finds out whether any member of a view is still in the world, by connecting to each.
class LivenessProbe {
 public:
  enum class Result : uint8_t { kAllGone, kNoAnswer, kAlive };

  // Copies what it needs from `localMember`, and so may outlive it.
  explicit LivenessProbe(const LocalMember& localMember)
      : loop_(localMember.plane().loop),
        hello_(localMember.hello(net::Purpose::kJoin, 0, 0)),
        key_(localMember.key()),
        timeout_(localMember.heartbeatTimeout()) {}

  // Blocks, so call it only on a store worker. Throws JoinError if a member has another secret or
  // an incompatible release.
  Result run(const View& view) const;

 private:
  EventLoop& loop_;
  const net::Hello hello_;
  const net::Key key_;
  const Duration timeout_;
};

}  // namespace multiworld::control
