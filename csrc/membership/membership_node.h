#pragma once

// How one member, or newcomer, takes part in choosing views. It does no I/O: time and events come
// in as arguments, and what must be done comes out of step().
//
//   1. A member whose program calls regroup() checks in with the lowest rank that it believes to be
//      alive, who thereby becomes a Coordinator and summons the rest.
//   2. The convener selects a proposal (selection.h), and the arbiter picks one proposal per epoch:
//      the store, or a majority (paxos.h). Safety rests on that alone.
//   3. Whoever learns a view tells those it knows to be waiting. A letter from an earlier epoch is
//      answered with the current view, which is how the slow catch up and the evicted find out.
//
// A newcomer applies to the lowest rank that it can reach, who names it in its check-ins.
//
// Letters may be lost when a watch is, so everything that matters is sent again until it is
// answered.

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "membership/coordinator.h"

namespace multiworld {

class MembershipNode {
 public:
  struct Actions {
    std::vector<std::pair<MemberInfo, MembershipMessage>>
        messages;                     // Sending one also watches its recipient.
    std::vector<MemberInfo> watches;  // Report with onReached and onLost.
    ViewPtr forStore;                 // Report with onStoreView or onStoreFailure.
  };

  enum class Role : uint8_t { kOutsider, kJoiner, kMember, kEvicted };

  // `patience` is the heartbeat timeout.
  MembershipNode(MemberInfo self, Duration timeout)
      : self_(std::move(self)), timeout_(std::min<Duration>(timeout, std::chrono::hours(24))) {}
  MembershipNode(MembershipNode&&) = delete;

  Role role() const { return role_; }

  // The latest that this member knows of. Null for an outsider.
  const ViewPtr& view() const { return view_; }

  // Makes this a member of a view that came about in another way: by founding, say.
  void localMember(ViewPtr view);

  // Asks to join the world whose latest known view this is. Null withdraws.
  void apply(ViewPtr view);

  // The program calls regroup(). The call is over when isCalling() turns false: then the view has
  // changed, or refusal() says why not, or else nothing needed to change.
  void call(Time deadline);
  void withdraw();
  bool isCalling() const { return deadline_.has_value(); }
  const std::optional<Refusal>& refusal() const { return refusal_; }

  void receive(MembershipMessage message) { inbox_.push_back(std::move(message)); }
  void onReached(MemberId id);
  void onLost(MemberId id, MemberState how);

  // What the current epoch's session has found. Each takes a rank.
  void onRevoked(const Failure& failure);
  void onAbstained(int rank);
  void sever(int rank);

  // The store's answer to the proposal of `epoch`.
  void onStoreView(ViewPtr view) { learn(std::move(view), true); }
  void onStoreFailure(uint64_t epoch, const Refusal& failure);

  // Call it after any of the above, and at nextStep().
  Actions step(Time now);
  Time nextStep() const;

  size_t joiners() const { return joiners_.size(); }

  // Whether it needs to watch nobody but applicants. The next letter to a member watches it again.
  bool isIdle() const {
    return role_ != Role::kJoiner && !isCalling() && !(coordinator_ && coordinator_->isConvened());
  }
  bool isJoiner(MemberId id) const { return joiners_.contains(id); }

  // Whether this member may still declare that it never voted on the next view.
  bool mayAbstain() const { return !acceptor_.hasVoted(); }

 private:
  void open(const MembershipMessage& message, Time now);
  void openAsMember(const MembershipMessage& message, Time now);
  void learn(ViewPtr view, bool announce);
  void enter(ViewPtr view);
  void endCall(std::optional<Refusal> refusal);
  void pursue(Time now);
  bool reviewContact(Time now);
  void chooseContact();
  void checkInWith(int rank, Time now);
  void runCoordinator(Time now);
  void send(const MemberInfo& to, MembershipMessage message);

  const MemberInfo self_;
  const Duration timeout_;
  Role role_ = Role::kOutsider;
  ViewPtr view_;
  std::deque<MembershipMessage> inbox_;
  Actions actions_;
  std::map<MemberId, MemberInfo> joiners_;

  // The program's call.
  uint64_t calls_ = 0;
  std::optional<Time> deadline_;
  std::optional<Refusal> refusal_;

  // For the current view.
  int rank_ = -1;
  bool broken_ = false;
  PeerStates known_;
  Acceptor acceptor_;
  std::optional<Coordinator> coordinator_;
  int contact_ = -1;         // The chosen convener, or whom a newcomer has applied to.
  std::set<int> summoners_;  // The conveners that follow this member's standing.
  bool changed_ = false;     // They have yet to hear of a change.
  int unanswered_ = 0;
  Time nextReminder_ = kNever;
};

}  // namespace multiworld
