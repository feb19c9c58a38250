#pragma once

// The policy for what to propose as the next view. Safety does not depend on it: whatever is
// proposed, the arbiter picks one view per epoch.

#include <cstdint>
#include <string>
#include <vector>

#include "membership/message.h"

namespace multiworld {

enum class MemberState : uint8_t {
  kUnknown,     // Has not checked in.
  kNotCalling,  // Has checked in, but its program is not in regroup().
  kCalling,     // Has checked in from regroup().
  kSilent,      // Missed its heartbeats or cannot be reached. It may be alive.
  kDead,        // Its process has exited, or it has left the world.
};

// What a coordinator knows about one member.
struct Participant {
  MemberState state = MemberState::kUnknown;
  bool suspected = false;            // See PeerStates::suspected.
  const CheckIn* checkIn = nullptr;  // Never null in the states kNotCalling and kCalling.
};

// Whether `votes` include more than half of `voters`, or exactly half and the lowest-ranked voter.
// Both have one flag per rank. Any two such majorities intersect.
bool isMajority(const std::vector<bool>& votes, const std::vector<bool>& voters);

struct Selection {
  enum class Decision : uint8_t { kWait, kWaitForSilent, kUnchanged, kPropose };

  Decision decision{};
  std::string reason{};  // For kWait and kWaitForSilent.
  ViewPtr proposal{};    // For kPropose.
};

// Proposes the callers of regroup(), and the newcomers for which there is room. It waits for live
// members that have not called and for polled newcomers, until `overdue`. If the callers are a
// minority of the members that may be alive, it also waits for the silent ones, until `graceOver`.
Selection select(const View& view, const std::vector<Participant>& participants, bool overdue,
                 bool graceOver);

}  // namespace multiworld
