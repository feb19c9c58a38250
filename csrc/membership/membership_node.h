#pragma once

// The view-change protocol, as the state machine of one member or newcomer. It does no I/O: time
// and events come in as arguments, and step() returns the actions that the caller must carry out.
//
//   1. A member whose program calls regroup() checks in with its contact: the lowest rank that it
//      believes to be alive. The contact then acts as Coordinator, and polls the other members.
//   2. The coordinator selects a proposal (selection.h) and submits it to the arbiter, which is the
//      store or a majority (paxos.h). The arbiter picks at most one view per epoch. That is the
//      only safety invariant, so a wrong suspicion or a rival coordinator cannot split the world.
//   3. A node that learns the new view sends it to the nodes that it knows to be waiting. It also
//      replies with its view to any message from an earlier epoch. That is how slow members catch
//      up, and how evicted ones find out.
//
// A newcomer sends a join request to its contact, which lists the newcomer in its check-ins. One
// that a max_size binds asks several members, so that the regroup which drops its contact knows of
// it too. If the store arbiter has lost the world's record, a RecordRestorer puts it back.
//
// Messages are lost when a connection fails, so every request is retried until it is answered.

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "membership/coordinator.h"
#include "membership/record_restorer.h"

namespace multiworld {

// Why the store arbiter gave no view for a proposal.
struct StoreFailure {
  Refusal refusal{};
  bool mayBeStored = false;      // A write of the proposal was sent.
  bool recordIsMissing = false;  // `refusal` then applies only if the record cannot be put back.
};

class MembershipNode {
 public:
  struct Actions {
    // To send a message, the caller must also watch its recipient.
    std::vector<std::pair<MemberInfo, MembershipMessage>> messages;
    std::vector<MemberInfo> watches;  // Report their liveness with onReached() and onLost().
    ViewPtr storeProposal;            // Report the result with onStoreView() or onStoreFailure().
    std::optional<RestoreRequest> restoreRequest;  // Report the result with onRestoreReply().
    std::string restoreError;                      // Why the record could not be put back.
  };

  enum class Role : uint8_t { kDetached, kJoiner, kMember, kEvicted };

  // The timeout is capped so that its multiples cannot overflow.
  MembershipNode(MemberInfo self, Duration heartbeatTimeout, JoinTerms terms = {})
      : self_(std::move(self)),
        terms_(terms),
        heartbeatTimeout_(std::min<Duration>(heartbeatTimeout, std::chrono::hours(24))) {}
  MembershipNode(MembershipNode&&) = delete;

  Role role() const { return role_; }
  bool hasJoined() const { return role_ == Role::kMember || role_ == Role::kEvicted; }

  // The latest view that this node knows. Null while it is detached.
  const ViewPtr& view() const { return view_; }

  // Adopts a view from outside this protocol: a world's first view, or one that the user forces.
  // A node that has already joined that world ignores it, since its own view is at least as new.
  void installView(ViewPtr view);

  // Asks the members of `view`, a world's latest known view, for admission. Null cancels.
  void requestJoin(ViewPtr view);

  // Whether a member has told this newcomer that there is no room for it. It stays true once the
  // newcomer has been admitted.
  bool isSpare() const { return isSpare_; }

  // Whether this newcomer has tried every member in vain since one last answered it.
  bool hasLostAllMembers() const { return hasLostAllMembers_; }
  bool areAllMembersDead() const;

  // Starts a call of regroup(), which is over when isCalling() turns false. Then either view() has
  // changed, or refusal() says why it could not, or no change was needed.
  void beginCall(Time deadline);
  void cancelCall();
  bool isCalling() const { return deadline_.has_value(); }
  const std::optional<Refusal>& refusal() const { return refusal_; }

  void receive(MembershipMessage message) { inbox_.push_back(std::move(message)); }
  void onReached(MemberId id);
  void onLost(MemberId id, MemberState state);

  // Events from the Session of the current epoch.
  void onRevoked(const Failure& failure);
  void onAbstained(int rank);
  void onExcluded(int rank) { peers_.excluded.insert(rank); }
  void onConflict(int rank);

  // The store arbiter's answer to a proposal. `epoch` is the epoch in which it was made.
  void onStoreView(ViewPtr view) { learnView(std::move(view), true); }
  void onStoreFailure(uint64_t epoch, const StoreFailure& failure);

  // Tries to put the record back into the store arbiter. A report that is out of date does no harm.
  void onRecordMissing();
  void onRestoreReply(uint64_t epoch, const RestoreReply& reply);

  // Call this after any of the events above, and at nextStep().
  Actions step(Time now);
  Time nextStep() const;

  // The newcomers that have asked this member to admit them.
  const JoinerQueue& joiners() const { return joiners_; }

  // Whether this node has no view change under way. It then needs to watch only its joiners.
  bool isIdle() const {
    return role_ != Role::kJoiner && !isCalling() && !(coordinator_ && coordinator_->isActive()) &&
           !(restorer_ && restorer_->isActive());
  }

  // Whether this member has had no part in choosing the next view, and so may abstain when it
  // leaves.
  bool mayAbstain() const {
    return !acceptor_.hasVoted() && !(restorer_ && restorer_->mayHaveStoredView());
  }

 private:
  bool isOwnWorld(uint64_t generation) const {
    return view_ && view_->config.generation == generation;
  }
  bool isBound() const { return terms_.isBound() || view_->config.hasMaxSize(); }
  void handle(const MembershipMessage& message, Time now);
  void handleAsNewcomer(const MembershipMessage& message);
  void onJoinRequest(const MembershipMessage& message);
  void handleAsMember(const MembershipMessage& message, Time now);
  void learnView(ViewPtr view, bool fromArbiter);
  void switchView(ViewPtr view);
  void endCall(std::optional<Refusal> refusal);
  void sendUpdates(Time now);
  void pollJoiners(Time now);
  void sendJoinRequests();
  bool reviewContact(Time now);
  void chooseContact();
  void checkInWith(int rank, Time now);
  void runRestorer(Time now);
  void runCoordinator(Time now);
  void send(const MemberInfo& to, MembershipMessage message);

  const MemberInfo self_;
  const JoinTerms terms_;
  const Duration heartbeatTimeout_;
  Role role_ = Role::kDetached;
  ViewPtr view_;
  std::deque<MembershipMessage> inbox_;
  Actions actions_;
  JoinerQueue joiners_;
  // Requests that name a view which this node has not seen yet. It handles them once it has, since
  // their senders would repeat them only after half a heartbeat timeout.
  std::map<MemberId, MembershipMessage> earlyJoinRequests_;
  bool isSpare_ = false;

  // The program's latest call of regroup(). It has a deadline while it lasts.
  uint64_t callId_ = 0;
  std::optional<Time> deadline_;
  std::optional<Refusal> refusal_;
  bool mustPollJoiners_ = false;

  // The state of the current epoch, which switchView() resets.
  int rank_ = -1;
  bool broken_ = false;
  PeerStates peers_;
  Acceptor acceptor_;
  std::optional<Coordinator> coordinator_;
  std::optional<RecordRestorer> restorer_;  // Every member has one under the store arbiter.
  std::optional<Refusal> deferredRefusal_;  // Of the proposal that waits for the restorer.
  int contact_ = -1;  // The rank that this node sends its check-ins or its join request to.
  std::set<int> subscribers_;  // The coordinators that get a check-in after each change of state.
  bool changed_ = false;       // The state has changed since the last check-ins.
  int unanswered_ = 0;         // Retries since the contact last sent anything.
  Time nextRetry_ = kNever;
  bool hasLostAllMembers_ = false;
};

}  // namespace multiworld
