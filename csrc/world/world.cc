#include "world/world.h"

#include "base/log.h"
#include "rendezvous/address_change.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/spare_wait.h"

namespace multiworld {
namespace {

// Leaving is how worlds normally end, and a member needs no warning about its own abort.
LogLevel levelOf(const Failure& failure, int rank) {
  const bool isOwnAbort = failure.cause == Cause::kAborted && failure.ranks == std::vector{rank};
  return isOwnAbort || failure.cause == Cause::kLeft ? LogLevel::kInfo : LogLevel::kWarning;
}

}  // namespace

std::shared_ptr<World> World::create(Options options, std::shared_ptr<store::Store> store,
                                     const Interrupt& interrupt) {
  options.validate();
  const Time deadline = later(options.joinStart.value_or(Clock::now()), options.joinTimeout);
  const auto joinUntilAdmitted = [&] {
    rendezvous::JoinAddress address(options.ip, options.listen,
                                    {deadline, interrupt, options.name});
    if (options.rank == rendezvous::kAnyRank) address.prepareForNewcomers();
    ViewPtr spareOf;
    for (;;) {
      std::shared_ptr<World> world(new World(options));
      world->spareOf_ = spareOf;
      try {
        world->join(options, store, deadline, address, interrupt);
      } catch (const rendezvous::AddressChange& change) {
        if (Clock::now() >= deadline) {
          throw JoinError(concat("the join timed out as this member moved to ",
                                 change.ip.empty() ? "the address of its host's name" : change.ip,
                                 ", because ", change.what()));
        }
        address.apply(change);
        continue;
      } catch (const EvictedError&) {
        spareOf = world->spareOf_;  // A spare stays one, so that it never founds a world.
        if (!spareOf && Clock::now() >= deadline) throw;
        continue;  // The program has not seen this world yet, so join again as a new member.
      }
      world->runtime_.add(world);
      return world;
    }
  };
  try {
    return withJoinErrors(options.name, joinUntilAdmitted);
  } catch (const rendezvous::WorldEnded& error) {
    throw JoinError(concat("world ", quote(options.name), " ", error.what()));
  }
}

std::shared_ptr<World> World::createFake(const Options& options) {
  options.validate();
  std::shared_ptr<World> world(new World(options));
  const auto localMember = std::make_shared<control::LocalMember>(
      world->runtime_.plane,
      control::MemberOptions{
          .world = options.name, .metadata = options.metadata, .label = options.label});
  View view{0, std::vector<MemberInfo>(options.size)};
  for (MemberInfo& member : view.members) member = {.id = randomId(), .label = "fake"};
  view.members.at(options.rank) = localMember->info();
  world->startEpoch(localMember, std::move(view));
  world->runtime_.add(world);
  return world;
}

World::~World() {
  if (runtime_.isInherited()) {
    (void)membership_.release();  // NOLINT(bugprone-unused-return-value): the parent owns it.
  } else if (epoch_) {
    // A failed join has not left its epoch, whose handlers must not outlive this object's fields.
    runLogged([this] { leave({}); });
  }
}

void World::join(const Options& options, std::shared_ptr<store::Store> store, Time deadline,
                 const rendezvous::JoinAddress& address, const Interrupt& interrupt) {
  const auto localMember = std::make_shared<control::LocalMember>(
      runtime_.plane,
      control::MemberOptions{name_, options.secret, options.ip, options.sharedMemory,
                             options.heartbeatTimeout, options.metadata, randomId(), options.listen,
                             options.label});
  membership_ = std::make_unique<control::MembershipDriver>(
      localMember, JoinTerms{options.stated.maxSize, options.spareOrder});
  const rendezvous::JoinRequest request{options.rank,    options.size,   options.arbiter,
                                        options.minSize, options.stated, options.settle};
  if (request.acceptsAnyRank()) membership_->notifyLauncher();
  std::optional<rendezvous::Rendezvous> rendezvous;
  std::optional<View> first;
  if (!spareOf_) {
    rendezvous.emplace(*localMember, *membership_, request, address);
    first = rendezvous->run(store, options.keepsRecord, deadline, interrupt);
  }
  if (!first) {
    rendezvous.reset();
    first = waitAsSpare(*localMember, store, options.joinTimeout, interrupt);
  }
  const auto view = std::make_shared<const View>(std::move(*first));
  membership_->installView(view, std::move(store), options.keepsRecord);

  const auto failure = startAndConnectEpoch(
      *view, request.acceptsAnyRank() ? std::nullopt : std::optional(deadline), interrupt);
  membership_->awaitRecord();
  if (!failure) return;
  if (!request.acceptsAnyRank()) throw JoinError(*failure);
  try {
    runRegroupRounds(options.joinTimeout, interrupt);
  } catch (const EvictedError& error) {
    throw EvictedError(concat(*failure, "; then ", error.what()));
  } catch (const RegroupError& error) {
    throw RegroupError(concat(*failure, "; then ", error.what()));
  }
}

View World::waitAsSpare(control::LocalMember& localMember, std::shared_ptr<store::Store> store,
                        Duration silenceTimeout, const Interrupt& interrupt) {
  auto lock = runtime_.plane.loop.lock();
  const MembershipNode& node = membership_->node();
  rendezvous::SpareWait wait(localMember, *membership_, std::move(store),
                             spareOf_ ? spareOf_ : node.view(), silenceTimeout);
  spareOf_ = wait.run(lock, interrupt);
  rendezvous::throwUnlessMember(*spareOf_, localMember.info().id);
  return *spareOf_;
}

// The old epoch is left after the new one has started, so that the control connections that both
// use stay open.
void World::startEpoch(std::shared_ptr<control::LocalMember> localMember, View view) {
  const int rank = view.rankOf(localMember->info().id);
  auto fresh = std::make_shared<Epoch>(runtime_, std::move(localMember), std::move(view),
                                       [this, rank](const control::EpochStatus::Error& error) {
                                         logLine(levelOf(error->failure, rank), error->what());
                                         notifyBroken(error);
                                       });
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Epoch> old = std::exchange(epoch_, std::move(fresh));
  previousEpoch_ = old;
  lock.unlock();
  if (!old) return;
  // The host runs ahead of a GPU, so even a synchronous call may not have run yet.
  if (const auto engine = old->deviceEngine()) engine->flush(Clock::now());
  old->session().supersede();
  old->leave({});
}

// Starts an epoch and waits for its neighbours. If some do not connect, returns the reason.
std::optional<std::string> World::startAndConnectEpoch(const View& view,
                                                       std::optional<Time> deadline,
                                                       const Interrupt& interrupt) {
  {
    const std::lock_guard transition(transitionMutex_);
    const auto localMember = membership_->localMember();
    if (!localMember) throw RegroupError("this member has left it");
    // Long enough for the failure detector to find a frozen neighbour, so that it can be named.
    const Duration timeout = localMember->heartbeatTimeout();
    if (!deadline) deadline = later(deadlineIn(timeout), timeout);
    startEpoch(localMember, view);
  }
  const auto current = epoch();
  try {
    current->session().awaitNeighbours(*deadline, interrupt);
    return std::nullopt;
  } catch (const JoinError& error) {
    return error.what();
  } catch (...) {
    const int rank = current->rank();
    current->revoke({Cause::kLeft, {rank}, concat("rank ", rank, " gave up joining")});
    throw;
  }
}

std::shared_ptr<Epoch> World::epoch() const {
  if (runtime_.isInherited()) {
    throw std::runtime_error(
        concat("world ", quote(name_), " belongs to the process that this one was forked from"));
  }
  const std::lock_guard lock(mutex_);
  return epoch_;
}

void World::onBroken(OnBroken callback) {
  epoch();  // Throws in a forked child.
  const std::lock_guard lock(mutex_);
  if (lastError_ && lastError_->epoch >= epoch_->view().epoch) postCallback(callback, lastError_);
  if (!destroyed_) onBroken_.push_back(std::move(callback));
}

void World::notifyBroken(const control::EpochStatus::Error& error) {
  const std::lock_guard lock(mutex_);
  for (const OnBroken& callback : onBroken_) postCallback(callback, error);
  if (!lastError_ || lastError_->epoch <= error->epoch) lastError_ = error;
}

void World::postCallback(const OnBroken& callback, const control::EpochStatus::Error& error) {
  const bool isCurrent = epoch_ && epoch_->view().epoch == error->epoch;
  const std::weak_ptr<Epoch> weak = isCurrent ? epoch_ : previousEpoch_;
  runtime_.callbacks.post(this, [callback, error, weak] {
    if (const auto epoch = weak.lock()) epoch->failPending();  // See Epoch::revokeError().
    callback(*error);
  });
}

void World::abort(const std::string& reason) {
  if (!runtime_.isInherited()) epoch()->abort(reason);
}

void World::addChild(std::shared_ptr<World> child, Epoch* epoch, const std::vector<int>& ranks) {
  if (epoch != nullptr) epoch->coupleWith(*child->epoch(), ranks);
  std::unique_lock lock(mutex_);
  children_.push_back(
      {std::move(child), epoch != nullptr ? std::optional(epoch->view().epoch) : std::nullopt});
  lock.unlock();
  destroyExpiredChildren();  // Another thread may have regrouped or destroyed this world meanwhile.
}

// A child stays in the list until it has been destroyed. So concurrent callers each destroy it, and
// none returns while it still lives.
void World::destroyExpiredChildren() {  // NOLINT(misc-no-recursion): children have children.
  std::unique_lock lock(mutex_);
  const std::vector<Child> children = children_;
  const uint64_t current = epoch_->view().epoch;
  lock.unlock();
  for (const Child& child : children) {
    if (!destroyed_ && child.epoch.value_or(current) == current) continue;
    child.world->destroy();
    const std::lock_guard relock(mutex_);
    std::erase(children_, child);
  }
}

void World::leave(Time since) {
  const std::lock_guard transition(transitionMutex_);
  if (membership_) membership_->stop();
  epoch()->leave(since);
}

void World::releaseRecord() {
  const std::shared_ptr<Epoch> last = epoch();
  const bool isBroken = last->status().revokeError() != nullptr;
  if (!membership_ || isBroken || last->view().config.arbiter != Arbiter::kStore) return;
  membership_->close(true);  // The runtime waits for all worlds together.
}

void World::destroy() {  // NOLINT(misc-no-recursion)
  if (runtime_.isInherited()) return;
  const auto self = shared_from_this();
  std::vector<OnBroken> released;  // Destroyed outside the locks, since they hold user code.
  destroyed_ = true;
  leave(Clock::now());
  if (membership_) membership_->close(epoch()->status().revokeError() != nullptr);
  runtime_.remove(self);
  destroyExpiredChildren();
  const std::lock_guard lock(mutex_);
  released.swap(onBroken_);
}

}  // namespace multiworld
