#pragma once

// The majority arbiter: single-decree Paxos among the members of the old view.
//
// A quorum is a majority of the whole old view, the dead included, since they may have voted before
// they died. Only members who left in good order without ever voting are not counted. That is safe
// even though proposers know of different ones: every quorum is then a majority of those who remain
// once all of them are taken out, so any two quorums meet.

#include <utility>
#include <vector>

#include "membership/message.h"
#include "membership/selection.h"

namespace multiworld {

class Acceptor {
 public:
  // The answer to a kPrepare or a kAccept.
  MembershipMessage answer(const MembershipMessage& request) {
    const bool granted = request.ballot >= promised_;
    if (granted) promised_ = request.ballot;
    if (request.kind == MembershipMessage::Kind::kPrepare) {
      return {MembershipMessage::Kind::kPromise, {}, promised_, accepted_, value_};
    }
    if (granted) {
      accepted_ = request.ballot;
      value_ = request.view;
    }
    return {MembershipMessage::Kind::kAccepted, {}, promised_};
  }

  bool hasVoted() const { return promised_.round > 0; }

 private:
  Ballot promised_;
  Ballot accepted_;
  ViewPtr value_;
};

// One ballot, from its kPrepare until it is chosen or abandoned.
class Campaign {
 public:
  enum class Step : uint8_t { kNone, kAskToAccept, kChosen };

  Campaign(Ballot ballot, ViewPtr proposal, int size)
      : ballot_(ballot), value_(std::move(proposal)), votes_(size) {}

  Ballot ballot() const { return ballot_; }
  const ViewPtr& value() const { return value_; }

  // Takes a kPromise or a kAccepted. Returns false if it shows that the ballot has been outbid.
  bool hear(const MembershipMessage& vote) {
    const auto expected =
        accepting_ ? MembershipMessage::Kind::kAccepted : MembershipMessage::Kind::kPromise;
    if (vote.ballot == ballot_ && vote.kind == expected) {
      votes_[vote.rank] = true;
      // A view that may have been chosen already takes the place of our own.
      if (!accepting_ && vote.view && vote.accepted > highestAccepted_) {
        highestAccepted_ = vote.accepted;
        value_ = vote.view;
      }
    }
    return vote.ballot <= ballot_;
  }

  // What follows from the votes so far. Each step is returned once.
  Step count(const std::vector<bool>& electorate) {
    if (!isMajority(votes_, electorate)) return Step::kNone;
    votes_.assign(votes_.size(), false);
    return std::exchange(accepting_, true) ? Step::kChosen : Step::kAskToAccept;
  }

 private:
  Ballot ballot_;
  ViewPtr value_;
  Ballot highestAccepted_;
  bool accepting_ = false;
  std::vector<bool> votes_;
};

}  // namespace multiworld
