#pragma once

// The messages of the view-change protocol, which membership_node.h describes.

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "membership/joiners.h"
#include "membership/view.h"

namespace multiworld {

// A Paxos ballot number. The proposer's rank makes it unique.
struct Ballot {
  uint64_t round = 0;
  int proposer = 0;

  auto operator<=>(const Ballot&) const = default;
};

// The state that a member reports to a coordinator.
struct CheckIn {
  uint64_t callId = 0;     // The number of the sender's latest call of regroup().
  bool calling = false;    // The sender's program is still in that call.
  bool toContact = false;  // The sender chose this coordinator, and is not just answering a poll.
  bool broken = false;     // The sender's epoch is revoked.
  Duration timeout{};      // The time left until the call's deadline.
  std::vector<int> unreachable{};  // The ranks that the sender has lost or conflicts with.
  std::vector<Joiner> joiners{};   // The newcomers that have asked the sender to admit them.
};

// Why a call of regroup() ended without a decision.
struct Refusal {
  std::string why{};
  bool isFinal = false;  // Another world has taken the name, so no later call can succeed.
};

struct MembershipMessage {
  enum class Kind : uint8_t {
    // To a coordinator. In both Paxos replies, `ballot` is the highest ballot that the sender has
    // promised, so a request was granted if that equals the requested one.
    kCheckIn,
    kPromise,   // Paxos phase 1b. `view` is the value last accepted, in the ballot `accepted`.
    kAccepted,  // Paxos phase 2b.
    // From a coordinator:
    kPoll,       // Asks a member for a check-in, or a newcomer for a kJoinRequest (joiners.h).
    kAck,        // Acknowledges a kCheckIn. Any member also acknowledges a kJoinRequest with it.
    kUnchanged,  // Ends the call `checkIn.callId`: the view needs no change.
    kRefused,    // Ends the call `checkIn.callId` with `refusal`.
    kPrepare,    // Paxos phase 1a, for `ballot`.
    kAccept,     // Paxos phase 2a, for `ballot` and `view`.
    // Between any two nodes:
    kDecided,      // Announces `view`. It is also the reply to any message from an earlier epoch.
    kViewRequest,  // Asks for a kDecided, after a message from an epoch unknown to the sender.
    kJoinRequest,  // From a newcomer that has seen the view of `epoch`.
    // Between members under the store arbiter (record_restorer.h):
    kConfirmRequest,  // Asks whether the record of this epoch may be put back, in `round`.
    kConfirmReply,    // Confirms that for `round`, unless it has a `refusal`.
    kCount,
  };

  Kind kind{};
  CheckIn checkIn{};
  Ballot ballot{};
  Ballot accepted{};
  ViewPtr view{};
  Refusal refusal{};

  // The sender and its current view. MembershipNode fills these in for every kind.
  MemberInfo from{};
  int rank = -1;  // -1 if the sender is not in that view.
  uint64_t generation = 0;
  uint64_t epoch = 0;

  uint64_t round = 0;    // Of a RecordRestorer.
  JoinTerms terms{};     // Of a kJoinRequest.
  bool isSpare = false;  // Of the kAck to a kJoinRequest: the world has no room for the newcomer.

  std::string encode() const;
  static MembershipMessage decode(std::string_view bytes);
};

}  // namespace multiworld
