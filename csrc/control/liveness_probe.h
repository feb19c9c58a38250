#pragma once

#include <functional>
#include <optional>

#include "control/local_member.h"

namespace multiworld::control {

// Finds out whether any member of a view is still in the world, by connecting to each. A member has
// one heartbeat timeout to answer, less the time for which its process is already known to be
// silent.
//
// The methods block, so call them only on a store worker. They throw JoinError if a member has
// another secret or an incompatible release.
class LivenessProbe {
 public:
  // Copies what it needs from `localMember`, and so may outlive it.
  explicit LivenessProbe(const LocalMember& localMember)
      : plane_(localMember.plane()),
        hello_(localMember.hello(net::Purpose::kJoin, 0, 0)),
        key_(localMember.key()),
        timeout_(localMember.heartbeatTimeout()) {}

  // Whether a member answers that it is in the world. While this waits, it calls `isObsolete` now
  // and then, without the loop's lock, and returns nullopt once that is true.
  std::optional<bool> isAnyAlive(const View& view, const std::function<bool()>& isObsolete) const;

  // Whether every member is known to have ended or left. A silent one is not.
  bool areAllGone(const View& view) const;

 private:
  enum class Result : uint8_t { kAllGone, kNoAnswer, kAlive };
  class Run;

  ControlPlane& plane_;
  const net::Hello hello_;
  const net::Key key_;
  const Duration timeout_;
};

}  // namespace multiworld::control
