#pragma once

// The majority arbiter: single-decree Paxos among the members of the old view.
//
// A quorum is a majority of the voters. Dead members remain voters, because they may have voted
// before they died. The only members that are not voters are those that abstained: they left, and
// declared that they had never voted.
//
// Proposers may know of different abstainers, and that is safe. No abstainer is in any quorum, so
// every quorum is also a majority of the members that remain once all abstainers are removed. Any
// two quorums therefore intersect.

#include <utility>
#include <vector>

#include "membership/message.h"
#include "membership/selection.h"

namespace multiworld {

class Acceptor {
 public:
  // Returns the reply to a kPrepare or a kAccept.
  MembershipMessage handle(const MembershipMessage& request) {
    using enum MembershipMessage::Kind;
    const bool granted = request.ballot >= promised_;
    if (granted) promised_ = request.ballot;
    if (request.kind == kPrepare) return {kPromise, {}, promised_, accepted_, value_};
    if (granted) {
      accepted_ = request.ballot;
      value_ = request.view;
    }
    return {kAccepted, {}, promised_};
  }

  bool hasVoted() const { return promised_.round > 0; }

 private:
  Ballot promised_;
  Ballot accepted_;
  ViewPtr value_;
};

// Runs one ballot, from its kPrepare until its value is chosen or the ballot is abandoned.
class Proposer {
 public:
  enum class Result : uint8_t { kPending, kPrepared, kChosen };

  Proposer(Ballot ballot, ViewPtr proposal, int size)
      : ballot_(ballot), value_(std::move(proposal)), votes_(size) {}

  Ballot ballot() const { return ballot_; }
  const ViewPtr& value() const { return value_; }

  // Records a kPromise or a kAccepted. Returns false if a higher ballot has preempted this one.
  bool onVote(const MembershipMessage& vote) {
    using enum MembershipMessage::Kind;
    if (vote.ballot == ballot_ && vote.kind == (accepting_ ? kAccepted : kPromise)) {
      votes_[vote.rank] = true;
      // A value that was accepted earlier may have been chosen, so it replaces the proposal.
      if (!accepting_ && vote.view && vote.accepted > highestAccepted_) {
        highestAccepted_ = vote.accepted;
        value_ = vote.view;
      }
    }
    return vote.ballot <= ballot_;
  }

  // Reports each phase's quorum once. After kPrepared, the caller must send kAccept.
  Result tally(const std::vector<bool>& voters) {
    if (!isMajority(votes_, voters)) return Result::kPending;
    votes_.assign(votes_.size(), false);
    return std::exchange(accepting_, true) ? Result::kChosen : Result::kPrepared;
  }

 private:
  Ballot ballot_;
  ViewPtr value_;
  Ballot highestAccepted_;
  bool accepting_ = false;
  std::vector<bool> votes_;  // The current phase's, by rank.
};

}  // namespace multiworld
