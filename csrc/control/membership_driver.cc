#include "control/membership_driver.h"

#include "base/timing.h"

namespace multiworld::control {

using Role = Council::Role;

Assembly::Assembly(std::shared_ptr<Seat> seat)
    : plane_(seat->plane()),
      seat_(std::move(seat)),
      council_(seat_->card(), seat_->heartbeatTimeout()) {
  const auto lock = plane_.loop.lock();
  observing_ = seat_->observe(*this);
  post_.emplace(*seat_, Post::Handlers{[this](Letter letter) {
                                         council_.receive(std::move(letter));
                                         stepSoon();
                                       },
                                       [this](MemberId id) {
                                         lost_.erase(id);
                                         council_.onReached(id);
                                         stepSoon();
                                       },
                                       [this](MemberId id, net::Loss loss) { lose(id, loss); }});
}

Assembly::~Assembly() {
  retire();
  close(false);
}

std::shared_ptr<Seat> Assembly::seat() {
  const auto lock = plane_.loop.lock();
  return post_ ? seat_ : nullptr;
}

void Assembly::apply(ViewPtr view, std::function<void(const ViewPtr&)> onAdmitted) {
  onAdmitted_ = std::move(onAdmitted);
  council_.apply(std::move(view));
  stepSoon();
}

void Assembly::enter(ViewPtr view, std::shared_ptr<store::Store> store, bool keepsRecord) {
  const auto lock = plane_.loop.lock();
  if (!post_) return;
  council_.seat(view);
  stepSoon();
  if (!store) return;
  recorded_ = view->charter.generation;
  Directory& directory = directory_.emplace(*seat_, std::move(store));
  if (!keepsRecord) return;  // close() still removes a record that a founder of release 0.3 wrote.
  if (view->charter.arbiter == Arbiter::kMajority && !directory.revivableAt().empty()) {
    heralded_ = plane_.herald.enrol(directory.revivableAt(), [&](std::function<void()> onRestored) {
      if (!keepsTheRecord()) return false;
      directory.publish(council_.view(), session_->fate().waiting(), std::move(onRestored));
      return true;
    });
  }
  // Until the record names them all, the death of the founder would look like that of the world.
  if (view->charter.generation == seat_->card().id) directory.publish(std::move(view), 0);
}

void Assembly::awaitRecord() {
  auto lock = plane_.loop.lock();
  if (directory_) directory_->await(lock);
}

ViewPtr Assembly::regroup(uint64_t epoch, Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  if (post_ && council_.view()->epoch == epoch) {
    council_.call(deadline);
    step();
  }
  while (!changed_.wait_for(lock, kInterruptPeriod,
                            [this] { return !post_ || !council_.isCalling(); })) {
    lock.unlock();
    try {
      if (interrupt) interrupt();
    } catch (...) {
      lock.lock();
      council_.withdraw();
      stepSoon();
      throw;
    }
    lock.lock();
  }
  if (council_.role() == Role::kEvicted) {
    throw EvictedError(
        concat("the others went on to epoch ", council_.view()->epoch, " without this member"));
  }
  if (!post_) throw RegroupError("this member has left it");
  if (council_.view()->epoch != epoch) return council_.view();
  const auto& refusal = council_.refusal();
  if (!refusal) return nullptr;
  if (refusal->isFinal) throw EvictedError(refusal->why);
  throw RegroupError(refusal->why);
}

void Assembly::retire() {
  const auto lock = plane_.loop.lock();
  post_.reset();
  timer_ = {};
  pruning_ = {};
  heralded_ = {};
  changed_.notify_all();
}

void Assembly::close(bool isBroken) {
  auto lock = plane_.loop.lock();
  observing_ = {};
  session_ = nullptr;
  std::shared_ptr<Seat> seat = std::move(seat_);
  if (!seat) return;
  lock.unlock();
  seat.reset();
  if (!directory_) return;
  // The store may have frozen with the member that broke the world. But the port of one that this
  // process serves must be free when the program goes on.
  const bool waits = !isBroken || directory_->isServedHere();
  lock.lock();
  runLogged([this] { directory_->close(recorded_); });
  if (waits) directory_->await(lock);
}

bool Assembly::isCurrent(const Session& session) const {
  const ViewPtr& view = council_.view();
  return council_.role() == Role::kMember && view->epoch == session.view().epoch &&
         view->charter == session.view().charter;
}

// That falls to the lowest rank that is still there.
bool Assembly::keepsTheRecord() const {
  if (session_ == nullptr || !isCurrent(*session_)) return false;
  if (session_->view().charter.generation != recorded_) return false;
  const Fate& fate = session_->fate();
  for (int rank = 0; rank < session_->rank(); ++rank) {
    const bool blamed = fate.ended() && fate.ending()->failure.isLossOf(rank);
    if (!blamed && !fate.hasLeft(rank) && !lost_.contains(session_->view().members[rank].id))
      return false;
  }
  return true;
}

void Assembly::onStart(Session& session) {
  session_ = &session;
  lobby_ = {session.rank()};
  lost_.clear();
  // Under the store arbiter, the record is where the view came from.
  const View& view = session.view();
  if (directory_ && view.epoch > 0 && view.charter.arbiter == Arbiter::kMajority &&
      keepsTheRecord()) {
    runLogged([this] { directory_->publish(council_.view(), 0); });
  }
  stepSoon();
}

void Assembly::onNews(const Session& session, const News& news) {
  if (!isCurrent(session) || (!news.failure && news.abstained.empty())) return;
  if (news.failure) council_.onRevoked(*news.failure);
  for (const int rank : news.abstained) council_.onAbstained(rank);
  stepSoon();
}

void Assembly::onLoss(const Session& session, int peer, net::Loss loss) {
  // A member that is gone from an epoch may only have moved on to the next.
  if (isCurrent(session) && loss != net::Loss::kGone) lose(session.view().members[peer].id, loss);
}

void Assembly::onSevered(const Session& session, int peer) {
  if (isCurrent(session)) council_.sever(peer);
}

bool Assembly::onLeave(const Session& session) {
  if (session_ == &session) session_ = nullptr;
  return !post_ && isCurrent(session) && council_.mayAbstain();
}

void Assembly::lose(MemberId id, net::Loss loss) {
  const bool dead = loss == net::Loss::kClosed || loss == net::Loss::kGone;
  if (council_.view() && council_.view()->rankOf(id) >= 0) lost_.insert(id);
  council_.onLost(id, dead ? Standing::kDead : Standing::kSilent);
  stepSoon();
}

// All that has come in by then is handled in one step.
void Assembly::stepSoon() {
  if (post_) timer_ = plane_.loop.at(Time{}, [this] { step(); });
}

void Assembly::step() {
  if (!post_) return;
  const Council::Actions actions = council_.step(Clock::now());
  const Time next = council_.nextStep();
  timer_ = next == kNever ? Subscription() : plane_.loop.at(next, [this] { step(); });
  // A convener has watched every member, and each has watched it.
  pruning_ = !council_.isIdle() ? Subscription() : plane_.loop.after(kIdleWatchTimeout, [this] {
    post_->prune([this](MemberId id) { return council_.isApplicant(id); });
  });

  for (const Card& member : actions.watches) post_->watch(member);
  for (const auto& [member, letter] : actions.letters) post_->send(member, letter);
  if (!council_.isCalling()) changed_.notify_all();
  if (onAdmitted_ && (council_.role() == Role::kMember || council_.role() == Role::kEvicted)) {
    std::exchange(onAdmitted_, nullptr)(council_.view());
  }
  if (actions.forStore) askStore(actions.forStore);
  if (session_ != nullptr) reportToSession();
}

void Assembly::askStore(const ViewPtr& proposal) {
  const auto done = [this, epoch = proposal->epoch - 1](ViewPtr view, const Refusal& failure) {
    view ? council_.onStoreView(std::move(view)) : council_.onStoreFailure(epoch, failure);
    stepSoon();
  };
  if (!directory_) return done(nullptr, {"the convener is still joining"});
  try {
    directory_->propose(proposal, done);
  } catch (const std::system_error& error) {
    done(nullptr, {error.what()});
  }
}

void Assembly::reportToSession() {
  const int rank = session_->rank();
  if (council_.role() == Role::kEvicted) {
    return session_->learn(
        {Failure{Cause::kTimeout, {rank}, concat("the others regrouped without rank ", rank)}});
  }
  // The council may be an epoch ahead, if a view was chosen after the regroup had given up. The
  // program must hear of newcomers all the same, or it would never call again.
  if (lobby_.waiting == council_.applicants()) return;
  lobby_ = {rank, lobby_.serial + 1, static_cast<uint32_t>(council_.applicants())};
  session_->learn({.lobbies = {lobby_}});
  if (directory_) directory_->publish(council_.view(), session_->fate().waiting());
}

}  // namespace multiworld::control
