#include "control/membership_driver.h"

#include "base/timing.h"

namespace multiworld::control {

using Role = MembershipNode::Role;
using store::RecordState;

MembershipDriver::MembershipDriver(std::shared_ptr<LocalMember> localMember, JoinTerms terms)
    : plane_(localMember->plane()),
      localMember_(std::move(localMember)),
      node_(localMember_->info(), localMember_->heartbeatTimeout(), terms) {
  const auto lock = plane_.loop.lock();
  observing_ = localMember_->observe(*this);
  const auto onMessage = [this](MembershipMessage message) {
    node_.receive(std::move(message));
    stepSoon();
  };
  const auto onReached = [this](MemberId id) {
    lost_.erase(id);
    node_.onReached(id);
    stepSoon();
  };
  const auto onLost = std::bind_front(&MembershipDriver::markLost, this);
  messenger_.emplace(*localMember_, MembershipMessenger::Handlers{onMessage, onReached, onLost});
}

MembershipDriver::~MembershipDriver() {
  stop();
  close(false);
}

std::shared_ptr<LocalMember> MembershipDriver::localMember() {
  const auto lock = plane_.loop.lock();
  return messenger_ ? localMember_ : nullptr;
}

void MembershipDriver::notifyLauncher() {
  const auto lock = plane_.loop.lock();
  notices_.emplace(*localMember_);
}

std::vector<Joiner> MembershipDriver::spares() const {
  if (session_ == nullptr || node_.joiners().empty()) return {};
  const auto departed = static_cast<int>(session_->status().departed().size());
  return node_.joiners().spares(session_->view().size() - departed);
}

void MembershipDriver::requestJoin(ViewPtr view, std::function<void(const ViewPtr&)> onAdmitted) {
  onAdmitted_ = std::move(onAdmitted);
  if (node_.hasJoined() && !onAdmitted_) return;
  node_.requestJoin(std::move(view));
  stepSoon();
}

void MembershipDriver::installView(ViewPtr view, std::shared_ptr<store::Store> store,
                                   bool keepsRecord) {
  const auto lock = plane_.loop.lock();
  if (!messenger_) return;
  node_.installView(view);
  stepSoon();
  if (!store) return;
  recordGeneration_ = view->config.generation;
  RecordPublisher& publisher = publisher_.emplace(*localMember_, std::move(store));
  if (!keepsRecord) return;
  if (const std::string address = publisher.location(); !address.empty()) {
    lossLog_.emplace(localMember_->world(), address, view->config.arbiter,
                     publisher.canReconnect());
    refreshing_ =
        plane_.recordRefresher.add(address, {std::bind_front(&MembershipDriver::checkRecord, this),
                                             [this] { noteRecordState(RecordState::kUnreachable); },
                                             [this] { return hasFirstRankLeft(); }});
  }
  // The bootstrap root, whose id is the generation, publishes the first view at once. While the
  // record names only the root, the root's death would look like the end of the whole world.
  if (view->config.generation == localMember_->info().id) publisher.publish(std::move(view), 0);
}

void MembershipDriver::awaitRecord() {
  auto lock = plane_.loop.lock();
  if (publisher_) publisher_->await(lock);
}

ViewPtr MembershipDriver::regroup(uint64_t epoch, Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  if (messenger_ && node_.view()->epoch == epoch) {
    node_.beginCall(deadline);
    step();
  }
  while (!changed_.wait_for(lock, kInterruptPeriod,
                            [this] { return !messenger_ || !node_.isCalling(); })) {
    lock.unlock();
    try {
      if (interrupt) interrupt();
    } catch (...) {
      lock.lock();
      node_.cancelCall();
      stepSoon();
      throw;
    }
    lock.lock();
  }
  if (node_.role() == Role::kEvicted) {
    throw EvictedError(
        concat("the others went on to epoch ", node_.view()->epoch, " without this member"));
  }
  if (!messenger_) throw RegroupError("this member has left it");
  if (node_.view()->epoch != epoch) return node_.view();
  const auto& refusal = node_.refusal();
  if (!refusal) return nullptr;
  if (refusal->isFinal) throw EvictedError(refusal->why);
  throw RegroupError(node_.view()->withLabels(refusal->why));
}

void MembershipDriver::watchStalls(StallLimits limits) {
  const auto lock = plane_.loop.lock();
  if (messenger_) stallWatch_.start(limits);
}

void MembershipDriver::exclude(MemberId id) {
  const auto lock = plane_.loop.lock();
  const int rank = session_ == nullptr ? -1 : session_->view().rankOf(id);
  if (rank >= 0) session_->applyGossip({.excluded = {rank}});
}

std::vector<MemberId> MembershipDriver::excluded() {
  const auto lock = plane_.loop.lock();
  std::vector<MemberId> ids;
  if (session_ == nullptr) return ids;
  for (const int rank : session_->gossip().excluded()) {
    ids.push_back(session_->view().members[rank].id);
  }
  return ids;
}

StallWatch::Status MembershipDriver::stallStatus() const {
  return {session_ != nullptr && isCurrent(*session_) ? session_ : nullptr, node_.isCalling()};
}

void MembershipDriver::stop() {
  const auto lock = plane_.loop.lock();
  messenger_.reset();
  timer_ = {};
  pruneTimer_ = {};
  refreshing_ = {};
  stallWatch_.stop();
  notices_.reset();
  changed_.notify_all();
}

void MembershipDriver::close(bool isBroken) {
  auto lock = plane_.loop.lock();
  observing_ = {};
  session_ = nullptr;
  std::shared_ptr<LocalMember> localMember = std::move(localMember_);
  if (!localMember) return;
  lock.unlock();
  localMember.reset();  // Its destructor takes the loop's lock.
  if (!publisher_) return;
  // In a broken world, the store may have frozen along with the culprit, so do not wait for it. The
  // exception is a store that this process serves, whose port must be free when close() returns.
  const bool waits = !isBroken || publisher_->isServedHere();
  lock.lock();
  runLogged([this] { publisher_->close(recordGeneration_); });
  if (waits) publisher_->await(lock);
}

bool MembershipDriver::isCurrent(const Session& session) const {
  const ViewPtr& view = node_.view();
  return node_.role() == Role::kMember && view->epoch == session.view().epoch &&
         view->config == session.view().config;
}

// The lowest rank that is neither lost nor departed keeps the world's record up to date.
bool MembershipDriver::isRecordKeeper() const {
  if (session_ == nullptr || !isCurrent(*session_)) return false;
  if (session_->view().config.generation != recordGeneration_) return false;
  const EpochStatus& status = session_->status();
  for (int rank = 0; rank < session_->rank(); ++rank) {
    const bool blamed = status.ended() && status.endError()->failure.isLossOf(rank);
    const bool lost = lost_.contains(session_->view().members[rank].id);
    if (!blamed && !lost && !status.hasLeft(rank)) return false;
  }
  return true;
}

bool MembershipDriver::checkRecord(const store::RecordRefresher::Done& done) {
  if (!publisher_ || !isRecordKeeper()) return false;
  const auto onDone = [this, done](RecordState state) {
    if (state == RecordState::kMissing) {
      node_.onRecordMissing();
      stepSoon();
    }
    done(state, noteRecordState(state));
  };
  publisher_->publish(node_.view(), session_->status().waiting(), spares(), onDone);
  return true;
}

bool MembershipDriver::hasFirstRankLeft() const {
  return session_ != nullptr && session_->status().hasLeft(0);
}

// Logs the state if it is news, and returns whether it is.
bool MembershipDriver::noteRecordState(RecordState state) {
  if (!lossLog_ || !messenger_ || !isRecordKeeper()) return false;
  // A store that rank 0 hosts ends when that member leaves, which is how such a world normally
  // ends. If the others regroup instead, they are warned in the next epoch. Torch's groups share
  // the store of the default group's rank 0, which need not be a member of each.
  const bool isExpected =
      state == RecordState::kUnreachable && session_->view().config.arbiter == Arbiter::kMajority &&
      (hasFirstRankLeft() || (publisher_ && !publisher_->canReconnect() &&
                              plane_.recordRefresher.anyExpectsLoss(publisher_->location())));
  return !isExpected && lossLog_->onState(state);
}

void MembershipDriver::onStart(Session& session) {
  if (notices_) notices_->onStart(session_, session);
  session_ = &session;
  pendingJoins_ = {session.rank()};
  published_ = {};
  lost_.clear();
  stallWatch_.onNewSession();
  // Only a view that Paxos chose needs publishing. The store arbiter's is in the record already.
  const View& view = session.view();
  if (publisher_ && view.epoch > 0 && view.config.arbiter == Arbiter::kMajority &&
      isRecordKeeper()) {
    runLogged([this] { publisher_->publish(node_.view(), 0); });
  }
  stepSoon();
}

void MembershipDriver::onGossip(const Session& session, const GossipUpdate& update) {
  if (!isCurrent(session)) return;
  // A member that leaves makes room for a spare, which changes the record.
  const bool movesSpares = !update.departed.empty() && !node_.joiners().empty();
  if (!update.failure && update.abstained.empty() && update.excluded.empty() && !movesSpares)
    return;
  if (update.failure) node_.onRevoked(*update.failure);
  for (const int rank : update.abstained) node_.onAbstained(rank);
  for (const int rank : update.excluded) node_.onExcluded(rank);
  stepSoon();
}

void MembershipDriver::onLoss(const Session& session, int peer, net::LossReason reason) {
  // kGone is no loss here: a member that is gone from this epoch may have moved to the next.
  if (!isCurrent(session) || reason == net::LossReason::kGone) return;
  markLost(session.view().members[peer].id, reason);
}

void MembershipDriver::onConflict(const Session& session, int peer) {
  if (isCurrent(session)) node_.onConflict(peer);
}

bool MembershipDriver::onLeave(const Session& session) {
  if (session_ == &session) session_ = nullptr;
  return !messenger_ && isCurrent(session) && node_.mayAbstain();
}

void MembershipDriver::markLost(MemberId id, net::LossReason reason) {
  const bool dead = reason == net::LossReason::kClosed || reason == net::LossReason::kGone;
  if (node_.view() && node_.view()->rankOf(id) >= 0) lost_.insert(id);
  node_.onLost(id, dead ? MemberState::kDead : MemberState::kSilent);
  stepSoon();
}

// Defers the step to the loop. That batches events, and keeps the Observer methods from calling
// back into the session.
void MembershipDriver::stepSoon() {
  if (messenger_) timer_ = plane_.loop.at(Time{}, [this] { step(); });
}

void MembershipDriver::step() {
  if (!messenger_) return;
  const MembershipNode::Actions actions = node_.step(Clock::now());
  const Time next = node_.nextStep();
  timer_ = next == kNever ? Subscription() : plane_.loop.at(next, [this] { step(); });
  // A coordinator watches every member, and each watches it. Close those connections once idle.
  pruneTimer_ = !node_.isIdle() ? Subscription() : plane_.loop.after(kIdleWatchTimeout, [this] {
    messenger_->prune([this](MemberId id) { return node_.joiners().contains(id); });
  });

  for (const MemberInfo& member : actions.watches) messenger_->watch(member);
  for (const auto& [member, message] : actions.messages) messenger_->send(member, message);
  if (!node_.isCalling()) changed_.notify_all();
  if (notices_ && node_.isSpare() && !node_.hasJoined()) notices_->onSpare();
  if (onAdmitted_ && node_.hasJoined()) std::exchange(onAdmitted_, nullptr)(node_.view());
  if (actions.storeProposal) proposeToStore(actions.storeProposal);
  if (actions.restoreRequest) restoreRecord(*actions.restoreRequest);
  if (lossLog_ && !actions.restoreError.empty()) {
    lossLog_->onRestoreError(node_.view()->withLabels(actions.restoreError));
  }
  if (session_ != nullptr) reportToSession();
}

void MembershipDriver::proposeToStore(const ViewPtr& proposal) {
  const auto done = [this, epoch = proposal->epoch - 1](ViewPtr view, const StoreFailure& failure) {
    if (!messenger_) return;  // An epoch without a member that has left is no eviction.
    view ? node_.onStoreView(std::move(view)) : node_.onStoreFailure(epoch, failure);
    stepSoon();
  };
  if (!publisher_) return done(nullptr, {Refusal{"the coordinator is still joining"}});
  try {
    publisher_->propose(proposal, done);
  } catch (const std::system_error& error) {
    done(nullptr, {Refusal{error.what()}});
  }
}

void MembershipDriver::restoreRecord(const RestoreRequest& request) {
  const auto done = [this, epoch = request.view->epoch](const RestoreReply& reply) {
    if (!messenger_) return;
    if (!reply.claim && reply.error.empty()) noteRecordState(RecordState::kPresent);
    node_.onRestoreReply(epoch, reply);
    stepSoon();
  };
  if (!publisher_) return done({.error = "this member is still joining"});
  try {
    publisher_->restore(request, done);
  } catch (const std::system_error& error) {
    done({.error = error.what()});
  }
}

void MembershipDriver::reportToSession() {
  const int rank = session_->rank();
  if (node_.role() == Role::kEvicted) {
    if (notices_) notices_->onEvicted();
    return session_->applyGossip(
        {Failure{Cause::kTimeout, {rank}, concat("the others regrouped without rank ", rank)}});
  }
  // Do not require isCurrent() here. The node is an epoch ahead of the session if a view was chosen
  // after regroup() gave up. The program must hear of newcomers, or it may never call again.
  PendingJoins joins{rank, pendingJoins_.version};
  for (const Joiner& joiner : node_.joiners().responsive()) {
    if (joiner.terms.isBound()) {
      joins.maxSizes.push_back(joiner.terms.maxSize);
    } else {
      ++joins.waiting;
    }
  }
  const bool isOnlyWitness = joins.waiting != pendingJoins_.waiting;
  if (joins != pendingJoins_) {
    ++joins.version;
    pendingJoins_ = joins;
    session_->applyGossip({.pendingJoins = {std::move(joins)}});
  }
  // Several members know of each spare, so only one records them. In a broken epoch it leaves that
  // to the periodic check, because the write would delay the proposal that admits a spare.
  std::pair current(session_->status().waiting(), spares());
  const bool hasNews = current != published_ && !session_->status().ended() && isRecordKeeper();
  if (!publisher_ || !(isOnlyWitness || hasNews)) return;
  publisher_->publish(node_.view(), current.first, current.second);
  published_ = std::move(current);
}

}  // namespace multiworld::control
