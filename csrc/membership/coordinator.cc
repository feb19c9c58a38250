#include "membership/coordinator.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {

using Kind = MembershipMessage::Kind;

Coordinator::Coordinator(ViewPtr view, int rank, Duration heartbeatTimeout, const PeerStates& peers)
    : view_(std::move(view)),
      rank_(rank),
      heartbeatTimeout_(heartbeatTimeout),
      peers_(peers),
      calls_(view_->size()) {}

void Coordinator::receive(const MembershipMessage& message, Time now) {
  if (message.kind == Kind::kCheckIn) return onCheckIn(message.rank, message.checkIn, now);
  highestRound_ = std::max(highestRound_, message.ballot.round);
  if (!proposer_ || proposer_->onVote(message)) return;
  // Preempted. Back off exponentially, with jitter, so that one of the duelling proposers finishes.
  proposer_.reset();
  const uint64_t jitter = (view_->members[rank_].id ^ highestRound_) * 0x9e3779b97f4a7c15 >> 58;
  nextProposal_ =
      now + std::min<Duration>(heartbeatTimeout_, 200us * (1 + jitter) * (1 << preemptions_));
  preemptions_ = std::min(preemptions_ + 1, 10);
}

void Coordinator::onCheckIn(int rank, const CheckIn& checkIn, Time now) {
  Call& call = calls_[rank];
  if (call.checkIn && checkIn.callId < call.checkIn->callId) return;
  if (checkIn.calling && call.result && call.result->checkIn.callId == checkIn.callId) {
    output_.messages.emplace_back(rank, *call.result);
    return;
  }
  // Only a call's first check-in sets its deadline. A retry after the deadline carries a timeout of
  // zero, and would keep moving the deadline to the present.
  if (!call.checkIn || !call.checkIn->calling || call.checkIn->callId != checkIn.callId) {
    call.deadline = later(now, checkIn.timeout);
  }
  call.checkIn = checkIn;
  if (checkIn.calling && checkIn.toContact) output_.messages.push_back({rank, {Kind::kAck}});
}

void Coordinator::onStoreFailure(const Refusal& failure) {
  awaitingStore_ = false;
  refuseCalls(kNever, failure.isFinal ? failure.why : "no store: " + failure.why, failure.isFinal);
}

void Coordinator::step(Time now) {
  nextStep_ = kNever;
  tallyVotes();
  if (!output_.chosen && isWanted()) {
    if (!activeSince_) nextPoll_ = activeSince_.emplace(now);
    if (isDue(nextPoll_, now)) {
      poll();
      nextPoll_ = later(now, heartbeatTimeout_);
      nextStep_ = std::min(nextStep_, nextPoll_);
    }
    maybePropose(now);
    if (isWanted()) return;
  }
  // Go idle. The check-ins would be stale by the next view change, which polls for new ones.
  if (activeSince_) {
    for (Call& call : calls_) call.checkIn.reset();
  }
  activeSince_.reset();
  proposer_.reset();
  nextProposal_ = {};
  nextStep_ = kNever;
}

// Whether a reachable caller of regroup() has chosen this coordinator.
bool Coordinator::isWanted() const {
  for (int rank = 0; rank < view_->size(); ++rank) {
    const auto& checkIn = calls_[rank].checkIn;
    if (checkIn && checkIn->calling && checkIn->toContact && !peers_.lost.contains(rank))
      return true;
  }
  return false;
}

// Lost members are polled too: one that has only moved to a later epoch replies with its view.
void Coordinator::poll() {
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (peers_.abstained.contains(rank)) continue;
    if (!calls_[rank].isCalling() || peers_.lost.contains(rank)) {
      output_.messages.push_back({rank, {Kind::kPoll}});
    }
  }
}

std::vector<Participant> Coordinator::participants() const {
  std::vector<Participant> all(calls_.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (const auto& checkIn = calls_[rank].checkIn) {
      all[rank] = {checkIn->calling ? MemberState::kCalling : MemberState::kNotCalling, false,
                   &*checkIn};
    }
  }
  for (const int rank : peers_.suspected) all[rank].suspected = true;
  for (const auto& [rank, state] : peers_.lost) all[rank].state = state;
  for (const int rank : peers_.abstained) all[rank].state = MemberState::kDead;

  // An excluded member is left out even if it calls, unless nobody else could carry on.
  const bool hasOthers = std::ranges::any_of(std::views::iota(0, view_->size()), [&](int rank) {
    return all[rank].state != MemberState::kDead && !peers_.excluded.contains(rank);
  });
  for (const int rank : peers_.excluded) {
    if (hasOthers) all[rank].state = MemberState::kDead;
  }
  return all;
}

std::vector<bool> Coordinator::voters() const {
  std::vector<bool> isVoter(calls_.size(), true);
  for (const int rank : peers_.abstained) isVoter[rank] = false;
  return isVoter;
}

// Whether so many voters are dead that Paxos can never finish. That must hold for a grace period,
// because the abstention of a member that has left may still be on its way.
bool Coordinator::isQuorumLost(Time now) {
  std::vector<bool> living(calls_.size(), true);
  for (const auto& [rank, state] : peers_.lost) living[rank] = state != MemberState::kDead;
  if (view_->config.arbiter == Arbiter::kStore || isMajority(living, voters())) {
    quorumLostSince_.reset();
    return false;
  }
  if (!quorumLostSince_) quorumLostSince_ = now;
  return isDue(*quorumLostSince_ + kCoordinatorGracePeriod, now);
}

void Coordinator::maybePropose(Time now) {
  const auto noMajority = [this] {
    std::vector<int> lost;
    for (const auto& [rank, state] : peers_.lost) {
      if (!peers_.abstained.contains(rank)) lost.push_back(rank);
    }
    return concat(
        "no majority of its ", calls_.size() - peers_.abstained.size(), " members: ",
        lost.empty() ? "the vote did not finish" : describeRanks(lost) + " cannot be reached");
  };
  if (isQuorumLost(now)) return refuseCalls(kNever, noMajority());

  const Time deadline =
      std::max(earliestDeadline(), activeSince_.value_or(now) + kCoordinatorGracePeriod);
  // A proposal in flight gets one heartbeat timeout past the deadline, since it may have been made
  // only at the deadline, when the members that had not called were left out.
  const bool proposed = awaitingStore_ || proposer_ || nextProposal_ != Time{};
  if (proposed && isDue(later(deadline, heartbeatTimeout_), now)) {
    refuseCalls(now - heartbeatTimeout_,
                awaitingStore_ ? "no store: it does not answer" : noMajority());
    nextStep_ = now;
    return;
  }
  if (awaitingStore_ || !isDue(nextProposal_, now)) return;
  proposer_.reset();

  const bool overdue = isDue(deadline, now);
  const bool graceOver =
      silentSince_ && isDue(later(later(*silentSince_, heartbeatTimeout_), heartbeatTimeout_), now);
  using enum Selection::Decision;
  Selection selection = select(*view_, participants(), overdue, graceOver);
  if (selection.decision == kPropose) return propose(std::move(selection.proposal), now);
  nextProposal_ = {};
  if (selection.decision == kUnchanged) {
    silentSince_.reset();
    return endCalls(kNever, {Kind::kUnchanged});
  }
  if (selection.decision == kWaitForSilent && !silentSince_) silentSince_ = nextStep_ = now;
  if (overdue) {
    refuseCalls(now, selection.reason);
    nextStep_ = now;
  }
}

void Coordinator::propose(ViewPtr proposal, Time now) {
  nextStep_ = now;  // The next step schedules the proposal's timeouts.
  if (view_->config.arbiter == Arbiter::kStore) {
    awaitingStore_ = true;
    output_.storeProposal = std::move(proposal);
    return;
  }
  const Ballot ballot{++highestRound_, rank_};
  proposer_.emplace(ballot, std::move(proposal), view_->size());
  nextProposal_ = later(now, heartbeatTimeout_ / 2);
  sendToVoters({Kind::kPrepare, {}, ballot});
}

void Coordinator::tallyVotes() {
  if (!proposer_) return;
  const Proposer::Result result = proposer_->tally(voters());
  if (result == Proposer::Result::kPrepared) {
    sendToVoters({Kind::kAccept, {}, proposer_->ballot(), {}, proposer_->value()});
  } else if (result == Proposer::Result::kChosen) {
    output_.chosen = proposer_->value();
  }
}

void Coordinator::sendToVoters(const MembershipMessage& message) {
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (peers_.isAvailable(rank)) output_.messages.emplace_back(rank, message);
  }
}

// Sends `result` to the callers whose deadlines are no later than `expiredBy`. kNever means all.
void Coordinator::endCalls(Time expiredBy, const MembershipMessage& result) {
  for (int rank = 0; rank < view_->size(); ++rank) {
    Call& call = calls_[rank];
    if (!call.checkIn || !call.checkIn->calling || call.deadline > expiredBy) continue;
    call.checkIn->calling = false;
    call.result.emplace(result).checkIn.callId = call.checkIn->callId;
    output_.messages.emplace_back(rank, *call.result);
  }
}

void Coordinator::refuseCalls(Time expiredBy, const std::string& why, bool isFinal) {
  endCalls(expiredBy, {.kind = Kind::kRefused, .refusal = {why, isFinal}});
}

Time Coordinator::earliestDeadline() const {
  Time earliest = kNever;
  for (const Call& call : calls_) {
    if (call.isCalling()) earliest = std::min(earliest, call.deadline);
  }
  return earliest;
}

// Returns whether `when` has been reached. If it has not, this also schedules a step for then.
bool Coordinator::isDue(Time when, Time now) {
  if (when > now) nextStep_ = std::min(nextStep_, when);
  return when <= now;
}

}  // namespace multiworld
