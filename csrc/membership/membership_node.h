#pragma once

// How one member, or newcomer, takes part in choosing views. It does no I/O: time and events come
// in as arguments, and what must be done comes out of step().
//
//   1. A member whose program calls regroup() checks in with the lowest rank that it believes to be
//      alive, who thereby becomes a Convener and summons the rest.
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

class Council {
 public:
  struct Actions {
    std::vector<std::pair<Card, Letter>> letters;  // Sending one also watches its recipient.
    std::vector<Card> watches;                     // Report with onReached and onLost.
    ViewPtr forStore;                              // Report with onStoreView or onStoreFailure.
  };

  enum class Role : uint8_t { kOutsider, kApplicant, kMember, kEvicted };

  // `patience` is the heartbeat timeout.
  Council(Card self, Duration patience)
      : self_(std::move(self)), patience_(std::min<Duration>(patience, std::chrono::hours(24))) {}
  Council(Council&&) = delete;

  Role role() const { return role_; }

  // The latest that this member knows of. Null for an outsider.
  const ViewPtr& view() const { return view_; }

  // Makes this a member of a view that came about in another way: by founding, say.
  void seat(ViewPtr view);

  // Asks to join the world whose latest known view this is. Null withdraws.
  void apply(ViewPtr view);

  // The program calls regroup(). The call is over when isCalling() turns false: then the view has
  // changed, or refusal() says why not, or else nothing needed to change.
  void call(Time deadline);
  void withdraw();
  bool isCalling() const { return deadline_.has_value(); }
  const std::optional<Refusal>& refusal() const { return refusal_; }

  void receive(Letter letter) { inbox_.push_back(std::move(letter)); }
  void onReached(MemberId id);
  void onLost(MemberId id, Standing how);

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

  size_t applicants() const { return applicants_.size(); }

  // Whether it needs to watch nobody but applicants. The next letter to a member watches it again.
  bool isIdle() const {
    return role_ != Role::kApplicant && !isCalling() && !(convener_ && convener_->isConvened());
  }
  bool isApplicant(MemberId id) const { return applicants_.contains(id); }

  // Whether this member may still declare that it never voted on the next view.
  bool mayAbstain() const { return !acceptor_.hasVoted(); }

 private:
  void open(const Letter& letter, Time now);
  void openAsMember(const Letter& letter, Time now);
  void learn(ViewPtr view, bool announce);
  void enter(ViewPtr view);
  void endCall(std::optional<Refusal> refusal);
  void pursue(Time now);
  bool reviewContact(Time now);
  void chooseContact();
  void checkInWith(int rank, Time now);
  void runConvener(Time now);
  void send(const Card& to, Letter letter);

  const Card self_;
  const Duration patience_;
  Role role_ = Role::kOutsider;
  ViewPtr view_;
  std::deque<Letter> inbox_;
  Actions actions_;
  std::map<MemberId, Card> applicants_;

  // The program's call.
  uint64_t calls_ = 0;
  std::optional<Time> deadline_;
  std::optional<Refusal> refusal_;

  // For the current view.
  int rank_ = -1;
  bool broken_ = false;
  Acquaintance known_;
  Acceptor acceptor_;
  std::optional<Convener> convener_;
  int contact_ = -1;         // The chosen convener, or whom a newcomer has applied to.
  std::set<int> summoners_;  // The conveners that follow this member's standing.
  bool changed_ = false;     // They have yet to hear of a change.
  int unanswered_ = 0;
  Time nextReminder_ = kNever;
};

}  // namespace multiworld
