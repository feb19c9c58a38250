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

// What one member knows about the other members of its epoch, by rank.
struct PeerStates {
  std::map<int, MemberState> lost;  // Found kSilent or kDead by this member's own watches.
  std::set<int> suspected;    // Blamed for the revoke, or not answering this member's check-ins.
  std::set<int> abstained;    // Left without voting, and so no longer voters (paxos.h).
  std::set<int> excluded;     // Dropped for keeping the others waiting. This member may be one.
  std::set<int> conflicting;  // Possibly alive, but unable to share an epoch with this member.

  bool isAvailable(int rank) const { return !lost.contains(rank) && !abstained.contains(rank); }
  bool isDead(int rank) const {
    return abstained.contains(rank) || (lost.contains(rank) && lost.at(rank) == MemberState::kDead);
  }
};

// Drives one view change: collects check-ins, selects a proposal, and submits it to the arbiter.
//
// There is no election: a member coordinates whenever a caller of regroup() chooses it, even if its
// own program is busy. Several may be active at once, which costs time but is safe.
class Coordinator {
 public:
  struct Output {
    std::vector<std::pair<int, MembershipMessage>> messages;  // With the recipient's rank.
    ViewPtr storeProposal;  // A view to submit to the store arbiter.
    ViewPtr chosen;         // The view that Paxos has chosen.
  };

  // `peers` must outlive the coordinator.
  Coordinator(ViewPtr view, int rank, Duration heartbeatTimeout, const PeerStates& peers);

  // Handles a kCheckIn, kPromise or kAccepted from a member of the view.
  void receive(const MembershipMessage& message, Time now);
  void onStoreFailure(const Refusal& failure);

  // The proposal found no record, and the record is back. The next step proposes again.
  void onRecordRestored() { awaitingStore_ = false; }

  // Advances the view change. Call this after every event, and at nextStep().
  void step(Time now);
  Time nextStep() const { return nextStep_; }

  bool isActive() const { return activeSince_.has_value(); }

  Output takeOutput() { return std::exchange(output_, {}); }

 private:
  // One member's latest call of regroup().
  struct Call {
    std::optional<CheckIn> checkIn;
    Time deadline = kNever;
    std::optional<MembershipMessage> result;  // Kept to be sent again, in case it was lost.

    bool isCalling() const { return checkIn && checkIn->calling; }
  };

  void onCheckIn(int rank, const CheckIn& checkIn, Time now);
  bool isWanted() const;
  void poll();
  std::vector<Participant> participants() const;
  std::vector<bool> voters() const;
  bool isQuorumLost(Time now);
  void maybePropose(Time now);
  void propose(ViewPtr proposal, Time now);
  void tallyVotes();
  void sendToVoters(const MembershipMessage& message);
  void endCalls(Time expiredBy, const MembershipMessage& result);
  void refuseCalls(Time expiredBy, const std::string& why, bool isFinal = false);
  Time earliestDeadline() const;
  bool isDue(Time when, Time now);

  const ViewPtr view_;
  const int rank_;
  const Duration heartbeatTimeout_;
  const PeerStates& peers_;
  std::vector<Call> calls_;  // By rank.

  std::optional<Time> activeSince_;  // Set while some caller wants this coordinator to act.
  Time nextPoll_ = kNever;
  std::optional<Time> silentSince_;  // When the wait for silent members began.
  std::optional<Time> quorumLostSince_;
  bool awaitingStore_ = false;
  std::optional<Proposer> proposer_;
  Time nextProposal_{};  // When a stalled or preempted ballot is retried. Zero if there is none.
  uint64_t highestRound_ = 0;
  int preemptions_ = 0;
  Time nextStep_ = kNever;
  Output output_;
};

}  // namespace multiworld
