#include "membership/coordinator.h"

#include <algorithm>

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {

using Kind = Letter::Kind;

Convener::Convener(ViewPtr view, int rank, Duration patience, const Acquaintance& known)
    : view_(std::move(view)),
      rank_(rank),
      patience_(patience),
      known_(known),
      guests_(view_->size()) {}

void Convener::receive(const Letter& letter, Time now) {
  if (letter.kind == Kind::kCheckIn) return onCheckIn(letter.rank, letter.checkIn, now);
  highestRound_ = std::max(highestRound_, letter.ballot.round);
  if (!campaign_ || campaign_->hear(letter)) return;
  // Rivals pause for different and growing times, so that one of them gets through.
  campaign_.reset();
  const uint64_t scatter = (view_->members[rank_].id ^ highestRound_) * 0x9e3779b97f4a7c15 >> 58;
  nextProposal_ = now + std::min<Duration>(patience_, 200us * (1 + scatter) * (1 << defeats_));
  defeats_ = std::min(defeats_ + 1, 10);
}

void Convener::onCheckIn(int rank, const CheckIn& checkIn, Time now) {
  Guest& guest = guests_[rank];
  if (guest.checkIn && checkIn.call < guest.checkIn->call) return;
  if (checkIn.calling && guest.farewell && guest.farewell->checkIn.call == checkIn.call) {
    output_.letters.emplace_back(rank, *guest.farewell);
    return;
  }
  // A reminder after the deadline has no patience left, and must not move the deadline up to now.
  if (!guest.checkIn || !guest.checkIn->calling || guest.checkIn->call != checkIn.call) {
    guest.deadline = later(now, checkIn.patience);
  }
  guest.checkIn = checkIn;
  if (checkIn.calling && checkIn.chosen) output_.letters.emplace_back(rank, Letter{Kind::kNoted});
}

void Convener::onStoreFailure(const Refusal& failure) {
  awaitingStore_ = false;
  refuse(kNever, failure.isFinal ? failure.why : "no store: " + failure.why, failure.isFinal);
}

void Convener::step(Time now) {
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
      nextStep_ = std::min(nextStep_, nextSummons_ = later(now, patience_));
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
void Convener::summon() {
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (known_.abstained.contains(rank)) continue;
    if (!guests_[rank].isCalling() || known_.lost.contains(rank)) {
      output_.letters.emplace_back(rank, Letter{Kind::kSummon});
    }
  }
}

std::vector<Attendee> Convener::attendees() const {
  std::vector<Attendee> all(guests_.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (const auto& checkIn = guests_[rank].checkIn) {
      all[rank] = {checkIn->calling ? Standing::kCalling : Standing::kBusy, false, &*checkIn};
    }
  }
  for (const int rank : known_.suspected) all[rank].suspected = true;
  for (const auto& [rank, standing] : known_.lost) all[rank].standing = standing;
  for (const int rank : known_.abstained) all[rank].standing = Standing::kDead;
  return all;
}

std::vector<bool> Convener::electorate() const {
  std::vector<bool> voters(guests_.size(), true);
  for (const int rank : known_.abstained) voters[rank] = false;
  return voters;
}

// Whether so many have died that no majority can ever be had.
bool Convener::isHopeless(Time now) {
  std::vector<bool> living(guests_.size(), true);
  for (const auto& [rank, standing] : known_.lost) living[rank] = standing != Standing::kDead;
  if (view_->charter.arbiter == Arbiter::kStore || isMajority(living, electorate())) {
    hopelessSince_.reset();
    return false;
  }
  if (!hopelessSince_) hopelessSince_ = now;
  return hasCome(*hopelessSince_ + kSettlingTime, now);
}

void Convener::deliberate(Time now) {
  const auto noMajority = [this] {
    std::vector<int> lost;
    for (const auto& [rank, standing] : known_.lost) {
      if (!known_.abstained.contains(rank)) lost.push_back(rank);
    }
    return concat(
        "no majority of its ", guests_.size() - known_.abstained.size(), " members: ",
        lost.empty() ? "the vote did not finish" : describeRanks(lost) + " cannot be reached");
  };
  if (isHopeless(now)) return refuse(kNever, noMajority());

  const Time deadline = std::max(earliestDeadline(), convened_.value_or(now) + kSettlingTime);
  // A proposal that was made at the deadline still gets the time to be decided.
  const bool proposed = awaitingStore_ || campaign_ || nextProposal_ != Time{};
  if (proposed && hasCome(later(deadline, patience_), now)) {
    refuse(now - patience_, awaitingStore_ ? "no store: it does not answer" : noMajority());
    nextStep_ = now;
    return;
  }
  if (awaitingStore_ || !hasCome(nextProposal_, now)) return;
  campaign_.reset();

  const bool overdue = hasCome(deadline, now);
  const bool graceOver =
      silentSince_ && hasCome(later(later(*silentSince_, patience_), patience_), now);
  Selection selection = select(*view_, attendees(), overdue, graceOver);
  if (selection.verdict == Selection::Verdict::kPropose) {
    return propose(std::move(selection.proposal), now);
  }
  nextProposal_ = {};
  if (selection.verdict == Selection::Verdict::kUnchanged) {
    silentSince_.reset();
    return dismiss(kNever, {Kind::kUnchanged});
  }
  if (selection.verdict == Selection::Verdict::kWaitForSilent && !silentSince_) {
    silentSince_ = nextStep_ = now;
  }
  if (overdue) {
    refuse(now, selection.obstacle);
    nextStep_ = now;
  }
}

void Convener::propose(ViewPtr proposal, Time now) {
  nextStep_ = now;  // To set the timers of a proposal.
  if (view_->charter.arbiter == Arbiter::kStore) {
    awaitingStore_ = true;
    output_.forStore = std::move(proposal);
    return;
  }
  const Ballot ballot{++highestRound_, rank_};
  campaign_.emplace(ballot, std::move(proposal), view_->size());
  nextProposal_ = later(now, patience_ / 2);
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (!known_.lost.contains(rank) && !known_.abstained.contains(rank)) {
      output_.letters.emplace_back(rank, Letter{Kind::kPrepare, {}, ballot});
    }
  }
}

void Convener::countVotes() {
  const auto step = campaign_ ? campaign_->count(electorate()) : Campaign::Step::kNone;
  if (!campaign_ || step == Campaign::Step::kNone) return;
  if (step == Campaign::Step::kChosen) {
    output_.chosen = campaign_->value();
    return;
  }
  for (int rank = 0; rank < view_->size(); ++rank) {
    if (!known_.lost.contains(rank) && !known_.abstained.contains(rank)) {
      output_.letters.emplace_back(
          rank, Letter{Kind::kAccept, {}, campaign_->ballot(), {}, campaign_->value()});
    }
  }
}

// Ends the calls whose deadlines are no later than `expiredBy`.
void Convener::dismiss(Time expiredBy, const Letter& farewell) {
  for (int rank = 0; rank < view_->size(); ++rank) {
    Guest& guest = guests_[rank];
    if (!guest.checkIn || !guest.checkIn->calling || guest.deadline > expiredBy) continue;
    guest.checkIn->calling = false;
    guest.farewell.emplace(farewell).checkIn.call = guest.checkIn->call;
    output_.letters.emplace_back(rank, *guest.farewell);
  }
}

void Convener::refuse(Time expiredBy, const std::string& why, bool isFinal) {
  dismiss(expiredBy, {.kind = Kind::kRefused, .refusal = {why, isFinal}});
}

Time Convener::earliestDeadline() const {
  Time earliest = kNever;
  for (const Guest& guest : guests_) {
    if (guest.isCalling()) earliest = std::min(earliest, guest.deadline);
  }
  return earliest;
}

// If not, the next step is no later than that.
bool Convener::hasCome(Time when, Time now) {
  if (when > now) nextStep_ = std::min(nextStep_, when);
  return when <= now;
}

}  // namespace multiworld
