#include "membership/membership_node.h"

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {
namespace {

using Kind = MembershipMessage::Kind;

// Requests are retried twice per heartbeat timeout. After this many retries without an answer, the
// contact is suspected and the next rank takes its place.
constexpr int kMaxUnanswered = 3;

// For each rank that a node has skipped, it watches one more candidate beyond its contact, up to
// this many. A long run of frozen ranks then does not cost one heartbeat timeout per rank.
constexpr int kMaxStandbyWatches = 64;

// A newcomer that a max_size binds asks this many members besides its contact. They are
// spread evenly over the ranks, so that they are rarely all on one host.
constexpr int kMembersAsked = 16;

// The coordinator enforces a call's deadline. If its result has not arrived this many heartbeat
// timeouts after the deadline, the caller gives up by itself.
constexpr int kDecisionTimeouts = 2;

}  // namespace

void MembershipNode::installView(ViewPtr view) {
  if (!hasJoined() || !isOwnWorld(view->config.generation)) switchView(std::move(view));
}

void MembershipNode::requestJoin(ViewPtr view) {
  if (hasJoined()) return;
  if (!view || !isOwnWorld(view->config.generation)) isSpare_ = false;
  if (!view) {
    role_ = Role::kDetached;
    view_.reset();
    nextRetry_ = kNever;
  } else if (!isOwnWorld(view->config.generation) || view->epoch > view_->epoch) {
    switchView(std::move(view));
  }
}

bool MembershipNode::areAllMembersDead() const {
  for (int rank = 0; view_ && rank < view_->size(); ++rank) {
    if (!peers_.isDead(rank)) return false;
  }
  return view_ != nullptr;
}

void MembershipNode::beginCall(Time deadline) {
  if (role_ != Role::kMember) return;
  ++callId_;
  deadline_ = deadline;
  refusal_.reset();
  mustPollJoiners_ = true;
  changed_ = true;
}

void MembershipNode::cancelCall() {
  if (isCalling()) endCall(Refusal{"the call was given up"});
}

void MembershipNode::endCall(std::optional<Refusal> refusal) {
  deadline_.reset();
  refusal_ = std::move(refusal);
  nextRetry_ = kNever;
  unanswered_ = 0;
  changed_ = true;
}

void MembershipNode::onReached(MemberId id) {
  if (view_ && peers_.lost.erase(view_->rankOf(id)) > 0) changed_ = true;
}

void MembershipNode::onLost(MemberId id, MemberState state) {
  if (joiners_.erase(id)) changed_ = true;
  earlyJoinRequests_.erase(id);
  const int rank = view_ ? view_->rankOf(id) : -1;
  if (rank < 0 || rank == rank_) return;
  changed_ |= peers_.lost.insert_or_assign(rank, state).second;
}

void MembershipNode::onRevoked(const Failure& failure) {
  broken_ = changed_ = true;
  for (const int rank : failure.ranks) {
    if (rank != rank_ && failure.isLossOf(rank)) peers_.suspected.insert(rank);
  }
}

void MembershipNode::onAbstained(int rank) {
  if (rank != rank_) peers_.abstained.insert(rank);
}

void MembershipNode::onConflict(int rank) {
  changed_ |= peers_.conflicting.insert(rank).second;
}

void MembershipNode::onStoreFailure(uint64_t epoch, const StoreFailure& failure) {
  if (!coordinator_ || !restorer_ || view_->epoch != epoch) return;
  restorer_->onProposalFailed(failure.mayBeStored);
  if (!failure.recordIsMissing) return coordinator_->onStoreFailure(failure.refusal);
  deferredRefusal_ = failure.refusal;
  restorer_->start();
}

void MembershipNode::onRecordMissing() {
  if (restorer_) restorer_->start();
}

void MembershipNode::onRestoreReply(uint64_t epoch, const RestoreReply& reply) {
  if (restorer_ && view_->epoch == epoch) restorer_->onReply(reply);
}

MembershipNode::Actions MembershipNode::step(Time now) {
  // Messages from this node to itself go through the inbox too, so repeat until it stays empty.
  do {
    for (; !inbox_.empty(); inbox_.pop_front()) handle(inbox_.front(), now);
    pollJoiners(now);
    sendUpdates(now);
    runRestorer(now);
    runCoordinator(now);
  } while (!inbox_.empty());
  return std::exchange(actions_, {});
}

Time MembershipNode::nextStep() const {
  return std::min({nextRetry_, joiners_.nextExpiry(),
                   coordinator_ ? coordinator_->nextStep() : kNever,
                   restorer_ ? restorer_->nextStep() : kNever});
}

void MembershipNode::handle(const MembershipMessage& message, Time now) {
  if (message.kind == Kind::kDecided) return learnView(message.view, false);
  const bool sameWorld = isOwnWorld(message.generation);
  const bool senderIsBehind = hasJoined() && sameWorld && message.epoch < view_->epoch;
  const bool senderIsAhead = sameWorld && message.epoch > view_->epoch;
  if (senderIsAhead && message.kind == Kind::kJoinRequest &&
      earlyJoinRequests_.size() < kMaxMembers) {
    earlyJoinRequests_.insert_or_assign(message.from.id, message);
  }
  if (message.kind == Kind::kViewRequest || senderIsBehind) {
    if (view_) send(message.from, {.kind = Kind::kDecided, .view = view_});
    // A newcomer that has missed a view has still answered its poll.
    if (message.kind == Kind::kJoinRequest && joiners_.contains(message.from.id)) {
      changed_ |= joiners_.onRequest(message.from, message.terms);
    }
  } else if (!hasJoined()) {
    handleAsNewcomer(message);
  } else if (senderIsAhead) {
    send(message.from, {Kind::kViewRequest});
  } else if (sameWorld && role_ == Role::kMember) {
    message.kind == Kind::kJoinRequest ? onJoinRequest(message) : handleAsMember(message, now);
  }
}

void MembershipNode::handleAsNewcomer(const MembershipMessage& message) {
  const bool sameWorld = isOwnWorld(message.generation);
  if (message.kind == Kind::kAck) {
    unanswered_ = 0;
    hasLostAllMembers_ = hasLostAllMembers_ && !sameWorld;
    isSpare_ = isSpare_ || (sameWorld && message.isSpare);
    return;
  }
  if (message.kind == Kind::kPoll && sameWorld && isBound()) {
    send(message.from, {.kind = Kind::kJoinRequest, .terms = terms_});
    if (message.epoch <= view_->epoch) return;
  }
  send(message.from, {Kind::kViewRequest});  // This node may be in a view that it has not seen.
}

void MembershipNode::onJoinRequest(const MembershipMessage& message) {
  const MemberId id = message.from.id;
  if (view_->rankOf(id) >= 0 || (joiners_.isFull() && !joiners_.contains(id))) return;
  JoinTerms terms = message.terms;
  if (view_->config.hasMaxSize()) terms.maxSize = view_->config.maxSize;
  changed_ |= joiners_.onRequest(message.from, terms);
  const bool isSpare = terms.isBound() && std::ranges::any_of(joiners_.spares(view_->size()),
                                                              [id](const Joiner& spare) {
                                                                return spare.info.id == id;
                                                              });
  send(message.from, {.kind = Kind::kAck, .isSpare = isSpare});
}

void MembershipNode::handleAsMember(const MembershipMessage& message, Time now) {
  const int rank = message.rank;
  if (rank < 0 || rank >= view_->size() || view_->members[rank].id != message.from.id) return;
  peers_.suspected.erase(rank);
  if (rank == contact_) unanswered_ = 0;
  // A partition may be one-way, so a lost sender stays lost until a new watch reaches it.
  if (peers_.lost.contains(rank)) actions_.watches.push_back(message.from);

  switch (message.kind) {
    case Kind::kPoll: subscribers_.insert(rank); return checkInWith(rank, now);
    case Kind::kUnchanged:
    case Kind::kRefused:
      if (!isCalling() || message.checkIn.callId != callId_) return;
      if (message.kind == Kind::kUnchanged) return endCall(std::nullopt);
      // Only the contact's refusal counts: another coordinator may fail where the contact succeeds.
      if (rank == contact_) endCall(message.refusal);
      return;
    case Kind::kPrepare:
    case Kind::kAccept: return send(message.from, acceptor_.handle(message));
    case Kind::kCheckIn:
      if (!coordinator_) coordinator_.emplace(view_, rank_, heartbeatTimeout_, peers_);
      [[fallthrough]];
    case Kind::kPromise:
    case Kind::kAccepted:
      if (coordinator_) coordinator_->receive(message, now);
      return;
    case Kind::kConfirmRequest:
    case Kind::kConfirmReply:
      if (restorer_) restorer_->receive(message);
      return;
    default: return;
  }
}

// Switches to `view` if it is newer, and forwards it. `fromArbiter` means that this node may be the
// only one that knows the view, so it must tell all the old and the new members.
void MembershipNode::learnView(ViewPtr view, bool fromArbiter) {
  const bool isNewer = isOwnWorld(view->config.generation) && view->epoch > view_->epoch;
  const bool applies = role_ == Role::kDetached ? view->rankOf(self_.id) >= 0 : isNewer;
  if (!applies || role_ == Role::kEvicted) return;

  std::map<MemberId, MemberInfo> recipients;
  if (role_ == Role::kMember) {
    const auto add = [&recipients](const MemberInfo& info) { recipients.emplace(info.id, info); };
    for (const Joiner& joiner : joiners_.all()) add(joiner.info);
    const bool toAll = fromArbiter || (coordinator_ && coordinator_->isActive());
    for (int rank = 0; rank < view_->size(); ++rank) {
      const bool isWaiting = toAll || subscribers_.contains(rank) || rank == contact_;
      if (isWaiting && !peers_.isDead(rank)) add(view_->members[rank]);
    }
    if (fromArbiter) std::ranges::for_each(view->members, add);
    recipients.erase(self_.id);
  }
  switchView(std::move(view));
  for (const auto& [id, info] : recipients) send(info, {.kind = Kind::kDecided, .view = view_});
}

void MembershipNode::switchView(ViewPtr view) {
  view_ = std::move(view);
  rank_ = view_->rankOf(self_.id);
  if (rank_ >= 0) {
    role_ = Role::kMember;
  } else {
    role_ = role_ == Role::kMember ? Role::kEvicted : Role::kJoiner;
  }
  if (role_ != Role::kMember) joiners_ = {};
  joiners_.eraseMembers(*view_);
  for (auto& [id, request] : std::exchange(earlyJoinRequests_, {})) receive(std::move(request));
  endCall(std::nullopt);
  coordinator_.reset();
  restorer_.reset();
  deferredRefusal_.reset();
  if (role_ == Role::kMember && view_->config.arbiter == Arbiter::kStore) {
    restorer_.emplace(view_, heartbeatTimeout_, peers_);
  }
  broken_ = changed_ = mustPollJoiners_ = hasLostAllMembers_ = false;
  peers_ = {};
  acceptor_ = {};
  contact_ = -1;
  subscribers_.clear();
}

void MembershipNode::pollJoiners(Time now) {
  changed_ |= joiners_.expire(now);
  if (!std::exchange(mustPollJoiners_, false)) return;
  joiners_.poll(
      later(now, std::max(kMinSparePollTimeout, heartbeatTimeout_ / kSparePollsPerTimeout)));
  for (const Joiner& joiner : joiners_.all()) {
    if (joiner.terms.isBound()) send(joiner.info, {Kind::kPoll});
  }
}

void MembershipNode::sendJoinRequests() {
  std::set<int> ranks{contact_};
  for (int index = 0; isBound() && index < kMembersAsked; ++index) {
    const int rank = index * view_->size() / kMembersAsked;
    if (peers_.isAvailable(rank)) ranks.insert(rank);
  }
  for (const int rank : ranks) {
    send(view_->members[rank], {.kind = Kind::kJoinRequest, .terms = terms_});
  }
}

// Sends check-ins or the join request: to all subscribers after a change, and to the contact when a
// retry is due.
void MembershipNode::sendUpdates(Time now) {
  if (deadline_ &&
      now >= later(*deadline_, kDecisionTimeouts * heartbeatTimeout_ + kCoordinatorGracePeriod)) {
    endCall(Refusal{concat("no decision came from rank ", contact_)});
  }
  const bool retry = (isCalling() || role_ == Role::kJoiner) && reviewContact(now);
  const bool changed = std::exchange(changed_, false);
  if (!changed && !retry) return;
  if (role_ == Role::kJoiner) {
    sendJoinRequests();
  } else if (role_ == Role::kMember) {
    if (isCalling()) subscribers_.insert(contact_);
    for (const int rank : subscribers_) {
      if (changed || rank == contact_) checkInWith(rank, now);
    }
  }
}

// Replaces the contact if necessary, and returns whether a retry is due. Each retry also watches
// the silent members again, in case they have recovered.
bool MembershipNode::reviewContact(Time now) {
  const bool retry = now >= nextRetry_;
  if (retry) {
    if (++unanswered_ >= kMaxUnanswered && contact_ != rank_) peers_.suspected.insert(contact_);
    for (const auto& [rank, state] : peers_.lost) {
      if (state == MemberState::kSilent) actions_.watches.push_back(view_->members[rank]);
    }
  }
  const int before = contact_;
  chooseContact();
  changed_ |= contact_ != before;
  if (retry || nextRetry_ == kNever) nextRetry_ = later(now, heartbeatTimeout_ / 2);
  return retry;
}

void MembershipNode::chooseContact() {
  const auto isSkipped = [this](int rank) {
    return rank != rank_ && (!peers_.isAvailable(rank) || peers_.suspected.contains(rank) ||
                             peers_.conflicting.contains(rank));
  };
  int rank = 0;
  while (rank < view_->size() && isSkipped(rank)) ++rank;
  if (rank == view_->size()) {
    // A member never skips itself, so only a newcomer runs out. It keeps its contact, or takes rank
    // 0 if it has none yet, and starts over at its next retry.
    contact_ = std::max(contact_, 0);
    hasLostAllMembers_ = true;
    if (unanswered_ > 0) peers_ = {};
    unanswered_ = 0;
    return;
  }
  if (rank == contact_) return;
  contact_ = rank;
  unanswered_ = 0;
  const int end =
      std::min(rank + std::min(rank, kMaxStandbyWatches), rank_ < 0 ? view_->size() : rank_);
  while (++rank < end) {
    if (!isSkipped(rank)) actions_.watches.push_back(view_->members[rank]);
  }
}

void MembershipNode::checkInWith(int rank, Time now) {
  CheckIn checkIn{callId_, isCalling(), rank == contact_, broken_};
  if (deadline_) checkIn.timeout = std::max(*deadline_, now) - now;
  checkIn.unreachable.assign(peers_.conflicting.begin(), peers_.conflicting.end());
  for (const auto& [other, state] : peers_.lost) checkIn.unreachable.push_back(other);
  checkIn.joiners = joiners_.all();
  send(view_->members[rank], {Kind::kCheckIn, std::move(checkIn)});
}

void MembershipNode::runRestorer(Time now) {
  if (!restorer_) return;
  restorer_->step(now);
  RecordRestorer::Output output = restorer_->takeOutput();
  for (auto& [rank, message] : output.messages) send(view_->members[rank], std::move(message));
  if (output.request) actions_.restoreRequest = std::move(output.request);
  if (!output.ended) return;
  actions_.restoreError = output.error;
  std::optional<Refusal> refusal = std::exchange(deferredRefusal_, std::nullopt);
  if (!refusal || !coordinator_) return;
  if (output.error.empty()) return coordinator_->onRecordRestored();
  if (!refusal->isFinal) refusal->why += ", which cannot be put back: " + output.error;
  coordinator_->onStoreFailure(*refusal);
}

void MembershipNode::runCoordinator(Time now) {
  if (!coordinator_) return;
  coordinator_->step(now);
  Coordinator::Output output = coordinator_->takeOutput();
  for (auto& [rank, message] : output.messages) send(view_->members[rank], std::move(message));
  if (output.storeProposal && restorer_) {
    restorer_->onProposal();
    actions_.storeProposal = std::move(output.storeProposal);
  }
  if (output.chosen) learnView(std::move(output.chosen), true);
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
