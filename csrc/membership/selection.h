#pragma once

// The rules for what to propose as the next view. Nothing here bears on safety: whatever is
// proposed, the arbiter picks one view per epoch.

#include <cstdint>
#include <string>
#include <vector>

#include "membership/message.h"

namespace multiworld {

enum class MemberState : uint8_t {
  kUnheard,
  kBusy,  // Alive, but its program has not called regroup().
  kCalling,
  kSilent,
  kDead,  // Its process or its seat is gone.
};

// What a convener knows of one member.
struct Participant {
  MemberState state = MemberState::kUnheard;
  bool suspected = false;  // Blamed, at second hand, for the end of the epoch.
  const CheckIn* checkIn = nullptr;
};

// Whether `voters` are more than half of `electorate`, or exactly half with its lowest rank among
// them. Both have one flag per rank. Any two such sets meet.
bool isMajority(const std::vector<bool>& voters, const std::vector<bool>& electorate);

struct Selection {
  enum class Decision : uint8_t { kWait, kWaitForSilent, kUnchanged, kPropose };

  Decision decision{};
  std::string obstacle{};  // For both kinds of waiting.
  ViewPtr proposal{};
};

// With `overdue`, members that have not called are left out. With `graceOver`, so are silent ones
// even if those who called are no majority.
Selection select(const View& view, const std::vector<Participant>& participants, bool overdue,
                 bool graceOver);

}  // namespace multiworld
