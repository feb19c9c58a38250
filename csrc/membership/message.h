#pragma once

// What members, and those who would be, send each other to choose the next view.

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "membership/view.h"

namespace multiworld {

// A Paxos ballot. Two proposers never share one.
struct Ballot {
  uint64_t round = 0;
  int proposer = 0;

  auto operator<=>(const Ballot&) const = default;
};

// What a member tells a convener about itself.
struct CheckIn {
  uint64_t call = 0;     // Counts its calls of regroup().
  bool calling = false;  // It is in that call now.
  bool chosen = false;   // It wants this convener to act, and is not only answering a summons.
  bool broken = false;   // Its epoch is revoked.
  Duration timeout{};
  std::vector<int> accused{};         // Those it cannot hear or reach.
  std::vector<MemberInfo> joiners{};  // The newcomers who wait at it.
};

// Why a call of regroup() ended without a decision.
struct Refusal {
  std::string why{};
  bool isFinal = false;  // The world has lost its name, so no later call can succeed.
};

struct MembershipMessage {
  enum class Kind : uint8_t {
    // To a convener:
    kCheckIn,
    kPromise,   // ballot: the highest promised. If that is the one asked for: accepted and view.
    kAccepted,  // ballot: the highest promised, which is the one asked for if it was accepted.
    // From a convener:
    kPoll,       // Check in, whether or not you are calling.
    kNoted,      // Your check-in has come.
    kUnchanged,  // checkIn.call is over: the view stays.
    kRefused,    // checkIn.call is over: refusal says why.
    kPrepare,    // ballot
    kAccept,     // ballot, view
    // Between any two:
    kDecided,  // view: the sender's. It is also the answer to every letter from an earlier epoch.
    kAsk,      // The sender has had a letter from an epoch that it does not know.
    kApply,    // From a newcomer, who has seen the view of this epoch.
    kCount,
  };

  Kind kind{};
  CheckIn checkIn{};
  Ballot ballot{};
  Ballot accepted{};
  ViewPtr view{};
  Refusal refusal{};

  // The envelope.
  MemberInfo from{};
  int rank = -1;  // The sender's, in its epoch.
  uint64_t generation = 0;
  uint64_t epoch = 0;

  std::string encode() const;
  static MembershipMessage decode(std::string_view bytes);
};

}  // namespace multiworld
