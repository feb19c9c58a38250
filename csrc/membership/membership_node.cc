#include "membership/membership_node.h"

#include <algorithm>

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {
namespace {

using Kind = MembershipMessage::Kind;

// A contact is reminded twice per heartbeat timeout, and passed over after this many in vain.
constexpr int kMostUnanswered = 3;

// When the lowest ranks are lost, this many more at most are watched at the same time, so that a
// long run of frozen ones does not cost a timeout each.
constexpr int kMostUnderstudies = 64;

// After its deadline, a call waits this many heartbeat timeouts for a convener's last word.
constexpr int kOvertime = 2;

}  // namespace

void MembershipNode::localMember(ViewPtr view) {
  if (role_ == Role::kOutsider || role_ == Role::kJoiner ||
      view_->config.generation != view->config.generation) {
    enter(std::move(view));
  }
}

void MembershipNode::apply(ViewPtr view) {
  if (role_ == Role::kMember || role_ == Role::kEvicted) return;
  if (!view) {
    role_ = Role::kOutsider;
    view_.reset();
    nextReminder_ = kNever;
  } else if (!view_ || view_->config.generation != view->config.generation ||
             view->epoch > view_->epoch) {
    enter(std::move(view));
  }
}

void MembershipNode::call(Time deadline) {
  if (role_ != Role::kMember) return;
  ++calls_;
  deadline_ = deadline;
  refusal_.reset();
  changed_ = true;
}

void MembershipNode::withdraw() {
  if (isCalling()) endCall(Refusal{"the call was given up"});
}

void MembershipNode::endCall(std::optional<Refusal> refusal) {
  deadline_.reset();
  refusal_ = std::move(refusal);
  nextReminder_ = kNever;
  unanswered_ = 0;
  changed_ = true;
}

void MembershipNode::onReached(MemberId id) {
  if (view_ && known_.lost.erase(view_->rankOf(id)) > 0) changed_ = true;
}

void MembershipNode::onLost(MemberId id, MemberState how) {
  if (joiners_.erase(id) > 0) changed_ = true;
  const int rank = view_ ? view_->rankOf(id) : -1;
  if (rank < 0 || rank == rank_) return;
  changed_ |= known_.lost.insert_or_assign(rank, how).second;
}

void MembershipNode::onRevoked(const Failure& failure) {
  broken_ = changed_ = true;
  for (const int rank : failure.ranks) {
    if (rank != rank_ && failure.isLossOf(rank)) known_.suspected.insert(rank);
  }
}

void MembershipNode::onAbstained(int rank) {
  if (rank != rank_) known_.abstained.insert(rank);
}

void MembershipNode::sever(int rank) {
  changed_ |= known_.severed.insert(rank).second;
}

void MembershipNode::onStoreFailure(uint64_t epoch, const Refusal& failure) {
  if (coordinator_ && view_->epoch == epoch) coordinator_->onStoreFailure(failure);
}

MembershipNode::Actions MembershipNode::step(Time now) {
  // Letters to itself go through the inbox too.
  do {
    for (; !inbox_.empty(); inbox_.pop_front()) open(inbox_.front(), now);
    pursue(now);
    runCoordinator(now);
  } while (!inbox_.empty());
  return std::exchange(actions_, {});
}

Time MembershipNode::nextStep() const {
  return std::min(nextReminder_, coordinator_ ? coordinator_->nextStep() : kNever);
}

void MembershipNode::open(const MembershipMessage& message, Time now) {
  if (message.kind == Kind::kDecided) return learn(message.view, false);
  const bool sameWorld = view_ && message.generation == view_->config.generation;
  const bool inside = role_ == Role::kMember || role_ == Role::kEvicted;
  if (message.kind == Kind::kAsk || (inside && sameWorld && message.epoch < view_->epoch)) {
    if (view_) send(message.from, {.kind = Kind::kDecided, .view = view_});
  } else if (!inside && message.kind == Kind::kNoted) {
    unanswered_ = 0;
  } else if (!inside || (sameWorld && message.epoch > view_->epoch)) {
    send(message.from, {Kind::kAsk});  // It may be a member of a view that it has not seen.
  } else if (sameWorld && role_ == Role::kMember) {
    openAsMember(message, now);
  }
}

void MembershipNode::openAsMember(const MembershipMessage& message, Time now) {
  if (message.kind == Kind::kApply) {
    if (view_->rankOf(message.from.id) >= 0 || joiners_.size() >= kMaxMembers) return;
    changed_ |= joiners_.emplace(message.from.id, message.from).second;
    return send(message.from, {Kind::kNoted});
  }
  const int rank = message.rank;
  if (rank < 0 || rank >= view_->size() || view_->members[rank].id != message.from.id) return;
  known_.suspected.erase(rank);
  if (rank == contact_) unanswered_ = 0;
  // It can be heard. It stays lost until it can be reached as well.
  if (known_.lost.contains(rank)) actions_.watches.push_back(message.from);

  switch (message.kind) {
    case Kind::kPoll: summoners_.insert(rank); return checkInWith(rank, now);
    case Kind::kUnchanged:
    case Kind::kRefused:
      if (!isCalling() || message.checkIn.call != calls_) return;
      if (message.kind == Kind::kUnchanged) return endCall(std::nullopt);
      // A convener that this member only answered may be worse off than the one it chose.
      if (rank == contact_) endCall(message.refusal);
      return;
    case Kind::kPrepare:
    case Kind::kAccept: return send(message.from, acceptor_.answer(message));
    case Kind::kCheckIn:
      if (!coordinator_) coordinator_.emplace(view_, rank_, timeout_, known_);
      [[fallthrough]];
    case Kind::kPromise:
    case Kind::kAccepted:
      if (coordinator_) coordinator_->receive(message, now);
      return;
    default: return;
  }
}

// With `announce`, this member had the view from the arbiter, so perhaps nobody else knows it.
void MembershipNode::learn(ViewPtr view, bool announce) {
  const bool isForMe = view->rankOf(self_.id) >= 0;
  if (role_ == Role::kOutsider ? !isForMe
                               : role_ == Role::kEvicted || view->epoch <= view_->epoch ||
                                     view->config.generation != view_->config.generation) {
    return;
  }
  std::map<MemberId, MemberInfo> audience;
  if (role_ == Role::kMember) {
    const auto invite = [&audience](const MemberInfo& info) { audience.emplace(info.id, info); };
    for (int rank = 0; rank < view_->size(); ++rank) {
      const bool follows = summoners_.contains(rank) || rank == contact_;
      const bool everyone = announce || (coordinator_ && coordinator_->isConvened());
      const auto lost = known_.lost.find(rank);
      const bool gone = known_.abstained.contains(rank) ||
                        (lost != known_.lost.end() && lost->second == MemberState::kDead);
      if ((everyone || follows) && !gone) invite(view_->members[rank]);
    }
    for (const auto& [id, joiner] : joiners_) invite(joiner);
    if (announce) std::ranges::for_each(view->members, invite);
    audience.erase(self_.id);
  }
  enter(std::move(view));
  for (const auto& [id, info] : audience) send(info, {.kind = Kind::kDecided, .view = view_});
}

void MembershipNode::enter(ViewPtr view) {
  view_ = std::move(view);
  rank_ = view_->rankOf(self_.id);
  if (rank_ >= 0) {
    role_ = Role::kMember;
  } else {
    role_ = role_ == Role::kMember ? Role::kEvicted : Role::kJoiner;
  }
  std::erase_if(joiners_, [this](const auto& entry) {
    return role_ != Role::kMember || view_->rankOf(entry.first) >= 0;
  });
  endCall(std::nullopt);
  coordinator_.reset();
  broken_ = changed_ = false;
  known_ = {};
  acceptor_ = {};
  contact_ = -1;
  summoners_.clear();
}

// Keeps the contact, and the other conveners, up to date.
void MembershipNode::pursue(Time now) {
  if (deadline_ && now >= later(*deadline_, kOvertime * timeout_ + kCoordinatorGracePeriod)) {
    endCall(Refusal{concat("no decision came from rank ", contact_)});
  }
  const bool remind = (isCalling() || role_ == Role::kJoiner) && reviewContact(now);
  const bool changed = std::exchange(changed_, false);
  if (role_ == Role::kJoiner && (changed || remind)) {
    send(view_->members[contact_], {Kind::kApply});
  } else if (role_ == Role::kMember && (changed || remind)) {
    if (isCalling()) summoners_.insert(contact_);
    for (const int rank : summoners_) {
      if (changed || rank == contact_) checkInWith(rank, now);
    }
  }
}

// Returns whether a reminder is due.
bool MembershipNode::reviewContact(Time now) {
  const bool remind = now >= nextReminder_;
  if (remind) {
    if (++unanswered_ >= kMostUnanswered && contact_ != rank_) known_.suspected.insert(contact_);
    for (const auto& [rank, how] : known_.lost) {
      if (how == MemberState::kSilent) actions_.watches.push_back(view_->members[rank]);
    }
  }
  const int before = contact_;
  chooseContact();
  changed_ |= contact_ != before;
  if (remind || nextReminder_ == kNever) nextReminder_ = later(now, timeout_ / 2);
  return remind;
}

void MembershipNode::chooseContact() {
  const auto isPassedOver = [this](int rank) {
    return rank != rank_ && (known_.lost.contains(rank) || known_.suspected.contains(rank) ||
                             known_.abstained.contains(rank) || known_.severed.contains(rank));
  };
  int rank = 0;
  while (rank < view_->size() && isPassedOver(rank)) ++rank;
  if (rank == view_->size()) {  // Only a newcomer runs out. It starts over at its next reminder.
    if (unanswered_ > 0) known_ = {};
    unanswered_ = 0;
    return;
  }
  if (rank == contact_) return;
  contact_ = rank;
  unanswered_ = 0;
  const int end =
      std::min(rank + std::min(rank, kMostUnderstudies), rank_ < 0 ? view_->size() : rank_);
  while (++rank < end) {
    if (!isPassedOver(rank)) actions_.watches.push_back(view_->members[rank]);
  }
}

void MembershipNode::checkInWith(int rank, Time now) {
  CheckIn checkIn{calls_, isCalling(), rank == contact_, broken_};
  if (deadline_) checkIn.timeout = std::max(*deadline_, now) - now;
  checkIn.accused.assign(known_.severed.begin(), known_.severed.end());
  for (const auto& [other, how] : known_.lost) checkIn.accused.push_back(other);
  for (const auto& [id, joiner] : joiners_) checkIn.joiners.push_back(joiner);
  send(view_->members[rank], {Kind::kCheckIn, std::move(checkIn)});
}

void MembershipNode::runCoordinator(Time now) {
  if (!coordinator_) return;
  coordinator_->step(now);
  Coordinator::Output output = coordinator_->takeOutput();
  for (auto& [rank, message] : output.messages) send(view_->members[rank], std::move(message));
  if (output.forStore) actions_.forStore = std::move(output.forStore);
  if (output.chosen) learn(std::move(output.chosen), true);
}

void MembershipNode::send(const MemberInfo& to, MembershipMessage message) {
  message.from = self_;
  message.rank = rank_;
  message.generation = view_ ? view_->config.generation : 0;
  message.epoch = view_ ? view_->epoch : 0;
  if (to.id == self_.id) {
    inbox_.push_back(std::move(message));
  } else {
    actions_.messages.emplace_back(to, std::move(message));
  }
}

}  // namespace multiworld
