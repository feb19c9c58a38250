#include "membership/coordinator.h"

#include <algorithm>

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {

using Kind = MembershipMessage::Kind;

Coordinator::Coordinator(ViewPtr view, int rank, Duration timeout, const PeerStates& known)
    : view_(std::move(view)),
      rank_(rank),
      timeout_(timeout),
      known_(known),
      guests_(view_->size()) {}

void Coordinator::receive(const MembershipMessage& message, Time now) {
  if (message.kind == Kind::kCheckIn) return onCheckIn(message.rank, message.checkIn, now);
  highestRound_ = std::max(highestRound_, message.ballot.round);
  if (!campaign_ || campaign_->hear(message)) return;
  // Rivals pause for different and growing times, so that one of them gets through.
  campaign_.reset();
  const uint64_t scatter = (view_->members[rank_].id ^ highestRound_) * 0x9e3779b97f4a7c15 >> 58;
  nextProposal_ = now + std::min<Duration>(timeout_, 200us * (1 + scatter) * (1 << defeats_));
  defeats_ = std::min(defeats_ + 1, 10);
}

void Coordinator::onCheckIn(int rank, const CheckIn& checkIn, Time now) {
  Guest& guest = guests_[rank];
  if (guest.checkIn && checkIn.call < guest.checkIn->call) return;
  if (checkIn.calling && guest.farewell && guest.farewell->checkIn.call == checkIn.call) {
    output_.messages.emplace_back(rank, *guest.farewell);
    return;
  }
  // A reminder after the deadline has no patience left, and must not move the deadline up to now.
  if (!guest.checkIn || !guest.checkIn->calling || guest.checkIn->call != checkIn.call) {
    guest.deadline = later(now, checkIn.timeout);
  }
  guest.checkIn = checkIn;
  if (checkIn.calling && checkIn.chosen)
    output_.messages.emplace_back(rank, MembershipMessage{Kind::kNoted});
}

void Coordinator::onStoreFailure(const Refusal& failure) {
  awaitingStore_ = false;
  refuse(kNever, failure.isFinal ? failure.why : "no store: " + failure.why, failure.isFinal);
}

void Coordinator::step(Time now) {
  nextStep_ = kNever;
  countVotes();
  const auto isWanted = [this] {
    for (int rank = 0; rank < view_->size(); ++rank) {
      const Guest& guest = guests_[rank];
      if (guest.isCalling() && guest.checkIn->chosen && !known_.lost.contains(rank)) return true;
    }
    return false;
  };
  if (!output_.chosen && isWanted()) {
    if (!convened_) nextSummons_ = convened_.emplace(now);
    if (hasCome(nextSummons_, now)) {
      summon();
      nextStep_ = std::min(nextStep_, nextSummons_ = later(now, timeout_));
    }
    deliberate(now);
    if (isWanted()) return;
  }
  // What was heard goes stale while nobody acts on it, so the next summons starts afresh.
  if (convened_) {
    for (Guest& guest : guests_) guest.checkIn.reset();
  }
  convened_.reset();
  campaign_.reset();
  nextProposal_ = {};
  nextStep_ = kNever;
}

// The dead are asked too: one that has only moved on to a later epoch answers with its view.
void Coordinator::summon() {
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (known_.abstained.contains(rank)) continue;
    if (!guests_[rank].isCalling() || known_.lost.contains(rank)) {
      output_.messages.emplace_back(rank, MembershipMessage{Kind::kPoll});
    }
  }
}

std::vector<Participant> Coordinator::participants() const {
  std::vector<Participant> all(guests_.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (const auto& checkIn = guests_[rank].checkIn) {
      all[rank] = {checkIn->calling ? MemberState::kCalling : MemberState::kBusy, false, &*checkIn};
    }
  }
  for (const int rank : known_.suspected) all[rank].suspected = true;
  for (const auto& [rank, state] : known_.lost) all[rank].state = state;
  for (const int rank : known_.abstained) all[rank].state = MemberState::kDead;
  return all;
}

std::vector<bool> Coordinator::electorate() const {
  std::vector<bool> voters(guests_.size(), true);
  for (const int rank : known_.abstained) voters[rank] = false;
  return voters;
}

// Whether so many have died that no majority can ever be had.
bool Coordinator::isHopeless(Time now) {
  std::vector<bool> living(guests_.size(), true);
  for (const auto& [rank, state] : known_.lost) living[rank] = state != MemberState::kDead;
  if (view_->config.arbiter == Arbiter::kStore || isMajority(living, electorate())) {
    hopelessSince_.reset();
    return false;
  }
  if (!hopelessSince_) hopelessSince_ = now;
  return hasCome(*hopelessSince_ + kCoordinatorGracePeriod, now);
}

void Coordinator::deliberate(Time now) {
  const auto noMajority = [this] {
    std::vector<int> lost;
    for (const auto& [rank, state] : known_.lost) {
      if (!known_.abstained.contains(rank)) lost.push_back(rank);
    }
    return concat(
        "no majority of its ", guests_.size() - known_.abstained.size(), " members: ",
        lost.empty() ? "the vote did not finish" : describeRanks(lost) + " cannot be reached");
  };
  if (isHopeless(now)) return refuse(kNever, noMajority());

  const Time deadline =
      std::max(earliestDeadline(), convened_.value_or(now) + kCoordinatorGracePeriod);
  // A proposal that was made at the deadline still gets the time to be decided.
  const bool proposed = awaitingStore_ || campaign_ || nextProposal_ != Time{};
  if (proposed && hasCome(later(deadline, timeout_), now)) {
    refuse(now - timeout_, awaitingStore_ ? "no store: it does not answer" : noMajority());
    nextStep_ = now;
    return;
  }
  if (awaitingStore_ || !hasCome(nextProposal_, now)) return;
  campaign_.reset();

  const bool overdue = hasCome(deadline, now);
  const bool graceOver =
      silentSince_ && hasCome(later(later(*silentSince_, timeout_), timeout_), now);
  Selection selection = select(*view_, participants(), overdue, graceOver);
  if (selection.decision == Selection::Decision::kPropose) {
    return propose(std::move(selection.proposal), now);
  }
  nextProposal_ = {};
  if (selection.decision == Selection::Decision::kUnchanged) {
    silentSince_.reset();
    return dismiss(kNever, {Kind::kUnchanged});
  }
  if (selection.decision == Selection::Decision::kWaitForSilent && !silentSince_) {
    silentSince_ = nextStep_ = now;
  }
  if (overdue) {
    refuse(now, selection.obstacle);
    nextStep_ = now;
  }
}

void Coordinator::propose(ViewPtr proposal, Time now) {
  nextStep_ = now;  // To set the timers of a proposal.
  if (view_->config.arbiter == Arbiter::kStore) {
    awaitingStore_ = true;
    output_.forStore = std::move(proposal);
    return;
  }
  const Ballot ballot{++highestRound_, rank_};
  campaign_.emplace(ballot, std::move(proposal), view_->size());
  nextProposal_ = later(now, timeout_ / 2);
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (!known_.lost.contains(rank) && !known_.abstained.contains(rank)) {
      output_.messages.emplace_back(rank, MembershipMessage{Kind::kPrepare, {}, ballot});
    }
  }
}

void Coordinator::countVotes() {
  const auto step = campaign_ ? campaign_->count(electorate()) : Campaign::Step::kNone;
  if (!campaign_ || step == Campaign::Step::kNone) return;
  if (step == Campaign::Step::kChosen) {
    output_.chosen = campaign_->value();
    return;
  }
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (!known_.lost.contains(rank) && !known_.abstained.contains(rank)) {
      output_.messages.emplace_back(
          rank, MembershipMessage{Kind::kAccept, {}, campaign_->ballot(), {}, campaign_->value()});
    }
  }
}

// Ends the calls whose deadlines are no later than `expiredBy`.
void Coordinator::dismiss(Time expiredBy, const MembershipMessage& farewell) {
  for (int rank = 0; rank < view_->size(); ++rank) {
    Guest& guest = guests_[rank];
    if (!guest.checkIn || !guest.checkIn->calling || guest.deadline > expiredBy) continue;
    guest.checkIn->calling = false;
    guest.farewell.emplace(farewell).checkIn.call = guest.checkIn->call;
    output_.messages.emplace_back(rank, *guest.farewell);
  }
}

void Coordinator::refuse(Time expiredBy, const std::string& why, bool isFinal) {
  dismiss(expiredBy, {.kind = Kind::kRefused, .refusal = {why, isFinal}});
}

Time Coordinator::earliestDeadline() const {
  Time earliest = kNever;
  for (const Guest& guest : guests_) {
    if (guest.isCalling()) earliest = std::min(earliest, guest.deadline);
  }
  return earliest;
}

// If not, the next step is no later than that.
bool Coordinator::hasCome(Time when, Time now) {
  if (when > now) nextStep_ = std::min(nextStep_, when);
  return when <= now;
}

}  // namespace multiworld
