#include "control/membership_driver.h"

#include "base/timing.h"

namespace multiworld::control {

using Role = MembershipNode::Role;

MembershipDriver::MembershipDriver(std::shared_ptr<LocalMember> localMember)
    : plane_(localMember->plane()),
      localMember_(std::move(localMember)),
      node_(localMember_->info(), localMember_->heartbeatTimeout()) {
  const auto lock = plane_.loop.lock();
  observing_ = localMember_->observe(*this);
  messenger_.emplace(
      *localMember_,
      MembershipMessenger::Handlers{[this](MembershipMessage message) {
                                      node_.receive(std::move(message));
                                      stepSoon();
                                    },
                                    [this](MemberId id) {
                                      lost_.erase(id);
                                      node_.onReached(id);
                                      stepSoon();
                                    },
                                    [this](MemberId id, net::LossReason loss) { lose(id, loss); }});
}

MembershipDriver::~MembershipDriver() {
  retire();
  close(false);
}

std::shared_ptr<LocalMember> MembershipDriver::localMember() {
  const auto lock = plane_.loop.lock();
  return messenger_ ? localMember_ : nullptr;
}

void MembershipDriver::apply(ViewPtr view, std::function<void(const ViewPtr&)> onAdmitted) {
  onAdmitted_ = std::move(onAdmitted);
  node_.apply(std::move(view));
  stepSoon();
}

void MembershipDriver::enter(ViewPtr view, std::shared_ptr<store::Store> store, bool keepsRecord) {
  const auto lock = plane_.loop.lock();
  if (!messenger_) return;
  node_.localMember(view);
  stepSoon();
  if (!store) return;
  recorded_ = view->config.generation;
  RecordPublisher& directory = publisher_.emplace(*localMember_, std::move(store));
  if (!keepsRecord) return;  // close() still removes a record that a founder of release 0.3 wrote.
  if (view->config.arbiter == Arbiter::kMajority && !directory.revivableAt().empty()) {
    refreshing_ =
        plane_.recordRefresher.add(directory.revivableAt(), [&](std::function<void()> onRestored) {
          if (!keepsTheRecord()) return false;
          directory.publish(node_.view(), session_->status().waiting(), std::move(onRestored));
          return true;
        });
  }
  // Until the record names them all, the death of the founder would look like that of the world.
  if (view->config.generation == localMember_->info().id) directory.publish(std::move(view), 0);
}

void MembershipDriver::awaitRecord() {
  auto lock = plane_.loop.lock();
  if (publisher_) publisher_->await(lock);
}

ViewPtr MembershipDriver::regroup(uint64_t epoch, Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  if (messenger_ && node_.view()->epoch == epoch) {
    node_.call(deadline);
    step();
  }
  while (!changed_.wait_for(lock, kInterruptPeriod,
                            [this] { return !messenger_ || !node_.isCalling(); })) {
    lock.unlock();
    try {
      if (interrupt) interrupt();
    } catch (...) {
      lock.lock();
      node_.withdraw();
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
  throw RegroupError(refusal->why);
}

void MembershipDriver::retire() {
  const auto lock = plane_.loop.lock();
  messenger_.reset();
  timer_ = {};
  pruning_ = {};
  refreshing_ = {};
  changed_.notify_all();
}

void MembershipDriver::close(bool isBroken) {
  auto lock = plane_.loop.lock();
  observing_ = {};
  session_ = nullptr;
  std::shared_ptr<LocalMember> localMember = std::move(localMember_);
  if (!localMember) return;
  lock.unlock();
  localMember.reset();
  if (!publisher_) return;
  // The store may have frozen with the member that broke the world. But the port of one that this
  // process serves must be free when the program goes on.
  const bool waits = !isBroken || publisher_->isServedHere();
  lock.lock();
  runLogged([this] { publisher_->close(recorded_); });
  if (waits) publisher_->await(lock);
}

bool MembershipDriver::isCurrent(const Session& session) const {
  const ViewPtr& view = node_.view();
  return node_.role() == Role::kMember && view->epoch == session.view().epoch &&
         view->config == session.view().config;
}

// That falls to the lowest rank that is still there.
bool MembershipDriver::keepsTheRecord() const {
  if (session_ == nullptr || !isCurrent(*session_)) return false;
  if (session_->view().config.generation != recorded_) return false;
  const EpochStatus& status = session_->status();
  for (int rank = 0; rank < session_->rank(); ++rank) {
    const bool blamed = status.ended() && status.ending()->failure.isLossOf(rank);
    if (!blamed && !status.hasLeft(rank) && !lost_.contains(session_->view().members[rank].id))
      return false;
  }
  return true;
}

void MembershipDriver::onStart(Session& session) {
  session_ = &session;
  pendingJoins_ = {session.rank()};
  lost_.clear();
  // Under the store arbiter, the record is where the view came from.
  const View& view = session.view();
  if (publisher_ && view.epoch > 0 && view.config.arbiter == Arbiter::kMajority &&
      keepsTheRecord()) {
    runLogged([this] { publisher_->publish(node_.view(), 0); });
  }
  stepSoon();
}

void MembershipDriver::onGossip(const Session& session, const GossipUpdate& update) {
  if (!isCurrent(session) || (!update.failure && update.abstained.empty())) return;
  if (update.failure) node_.onRevoked(*update.failure);
  for (const int rank : update.abstained) node_.onAbstained(rank);
  stepSoon();
}

void MembershipDriver::onLoss(const Session& session, int peer, net::LossReason loss) {
  // A member that is gone from an epoch may only have moved on to the next.
  if (isCurrent(session) && loss != net::LossReason::kGone)
    lose(session.view().members[peer].id, loss);
}

void MembershipDriver::onSevered(const Session& session, int peer) {
  if (isCurrent(session)) node_.sever(peer);
}

bool MembershipDriver::onLeave(const Session& session) {
  if (session_ == &session) session_ = nullptr;
  return !messenger_ && isCurrent(session) && node_.mayAbstain();
}

void MembershipDriver::lose(MemberId id, net::LossReason loss) {
  const bool dead = loss == net::LossReason::kClosed || loss == net::LossReason::kGone;
  if (node_.view() && node_.view()->rankOf(id) >= 0) lost_.insert(id);
  node_.onLost(id, dead ? MemberState::kDead : MemberState::kSilent);
  stepSoon();
}

// All that has come in by then is handled in one step.
void MembershipDriver::stepSoon() {
  if (messenger_) timer_ = plane_.loop.at(Time{}, [this] { step(); });
}

void MembershipDriver::step() {
  if (!messenger_) return;
  const MembershipNode::Actions actions = node_.step(Clock::now());
  const Time next = node_.nextStep();
  timer_ = next == kNever ? Subscription() : plane_.loop.at(next, [this] { step(); });
  // A convener has watched every member, and each has watched it.
  pruning_ = !node_.isIdle() ? Subscription() : plane_.loop.after(kIdleWatchTimeout, [this] {
    messenger_->prune([this](MemberId id) { return node_.isJoiner(id); });
  });

  for (const MemberInfo& member : actions.watches) messenger_->watch(member);
  for (const auto& [member, message] : actions.messages) messenger_->send(member, message);
  if (!node_.isCalling()) changed_.notify_all();
  if (onAdmitted_ && (node_.role() == Role::kMember || node_.role() == Role::kEvicted)) {
    std::exchange(onAdmitted_, nullptr)(node_.view());
  }
  if (actions.forStore) askStore(actions.forStore);
  if (session_ != nullptr) reportToSession();
}

void MembershipDriver::askStore(const ViewPtr& proposal) {
  const auto done = [this, epoch = proposal->epoch - 1](ViewPtr view, const Refusal& failure) {
    view ? node_.onStoreView(std::move(view)) : node_.onStoreFailure(epoch, failure);
    stepSoon();
  };
  if (!publisher_) return done(nullptr, {"the convener is still joining"});
  try {
    publisher_->propose(proposal, done);
  } catch (const std::system_error& error) {
    done(nullptr, {error.what()});
  }
}

void MembershipDriver::reportToSession() {
  const int rank = session_->rank();
  if (node_.role() == Role::kEvicted) {
    return session_->learn(
        {Failure{Cause::kTimeout, {rank}, concat("the others regrouped without rank ", rank)}});
  }
  // The council may be an epoch ahead, if a view was chosen after the regroup had given up. The
  // program must hear of newcomers all the same, or it would never call again.
  if (pendingJoins_.waiting == node_.joiners()) return;
  pendingJoins_ = {rank, pendingJoins_.serial + 1, static_cast<uint32_t>(node_.joiners())};
  session_->learn({.pendingJoins = {pendingJoins_}});
  if (publisher_) publisher_->publish(node_.view(), session_->status().waiting());
}

}  // namespace multiworld::control
