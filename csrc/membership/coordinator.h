#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "membership/paxos.h"
#include "membership/selection.h"

namespace multiworld {

// What one member has found out about the others in its epoch, by rank.
struct PeerStates {
  std::map<int, MemberState> lost;  // kSilent or kDead, at first hand.
  std::set<int> suspected;          // Blamed by others, or deaf to this member's check-ins.
  std::set<int> abstained;          // Left without voting.
  std::set<int> severed;            // Alive, perhaps, but not to be in one view with this member.
};

// The member that the others check in with. It collects the check-ins, selects a proposal and takes
// it to the arbiter. The role needs nothing of its member's program, and several members may hold
// it at once: that costs time but never safety.
class Coordinator {
 public:
  struct Output {
    std::vector<std::pair<int, MembershipMessage>> messages;  // By rank.
    ViewPtr forStore;  // Answer with onStoreFailure, or a decision.
    ViewPtr chosen;
  };

  // `patience` is the heartbeat timeout. `known` must outlive this.
  Coordinator(ViewPtr view, int rank, Duration timeout, const PeerStates& known);

  // Takes a kCheckIn, kPromise or kAccepted from a member of the view.
  void receive(const MembershipMessage& message, Time now);
  void onStoreFailure(const Refusal& failure);

  // Acts on what has happened. Call it after every event, and at nextStep().
  void step(Time now);
  Time nextStep() const { return nextStep_; }

  bool isConvened() const { return convened_.has_value(); }

  Output takeOutput() { return std::exchange(output_, {}); }

 private:
  struct Guest {
    std::optional<CheckIn> checkIn;
    Time deadline = kNever;
    std::optional<MembershipMessage> farewell;  // How its last call ended, in case it did not hear.

    bool isCalling() const { return checkIn && checkIn->calling; }
  };

  void onCheckIn(int rank, const CheckIn& checkIn, Time now);
  void summon();
  std::vector<Participant> participants() const;
  std::vector<bool> electorate() const;
  bool isHopeless(Time now);
  void deliberate(Time now);
  void propose(ViewPtr proposal, Time now);
  void countVotes();
  void dismiss(Time expiredBy, const MembershipMessage& farewell);
  void refuse(Time expiredBy, const std::string& why, bool isFinal = false);
  Time earliestDeadline() const;
  bool hasCome(Time when, Time now);

  const ViewPtr view_;
  const int rank_;
  const Duration timeout_;
  const PeerStates& known_;
  std::vector<Guest> guests_;

  std::optional<Time> convened_;  // Since when someone wants this convener to act.
  Time nextSummons_ = kNever;
  std::optional<Time> silentSince_;
  std::optional<Time> hopelessSince_;
  bool awaitingStore_ = false;
  std::optional<Campaign> campaign_;
  Time nextProposal_{};  // A ballot is given up then, and an outbid one is tried again.
  uint64_t highestRound_ = 0;
  int defeats_ = 0;
  Time nextStep_ = kNever;
  Output output_;
};

}  // namespace multiworld
