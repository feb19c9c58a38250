#include "world/world.h"

#include "base/log.h"
#include "control/rendezvous.h"

namespace multiworld {

std::shared_ptr<World> World::create(const Options& options, std::shared_ptr<control::Store> store,
                                     const Interrupt& interrupt) {
  options.validate();
  return explainingJoinErrors(options.name, [&] {
    std::shared_ptr<World> world(new World(options));
    world->store_ = std::move(store);
    world->join(options, interrupt);
    world->runtime_.add(world);
    return world;
  });
}

std::shared_ptr<World> World::createAlone(const Options& options) {
  options.validate();
  std::shared_ptr<World> world(new World(options));
  const auto seat = std::make_shared<control::Seat>(
      world->runtime_.plane, control::SeatOptions{.world = options.name, .note = options.note});
  View view{0, std::vector<Card>(options.size)};
  for (Card& member : view.members) member.id = randomId();
  view.members[options.rank] = seat->card();
  world->epoch_ = world->startEpoch(seat, std::move(view));
  world->runtime_.add(world);
  return world;
}

std::shared_ptr<Epoch> World::startEpoch(std::shared_ptr<control::Seat> seat, View view) {
  return std::make_shared<Epoch>(runtime_, std::move(seat), std::move(view),
                                 [this](const control::Fate::Error& error) { announce(error); });
}

void World::join(const Options& options, const Interrupt& interrupt) {
  const Time deadline = deadlineIn(options.joinTimeout);
  const auto seat = std::make_shared<control::Seat>(
      runtime_.plane, control::SeatOptions{name_, options.secret, options.ip, options.sharedMemory,
                                           options.heartbeatTimeout, options.note});
  control::Rendezvous rendezvous(*seat, options.rank, options.size);
  const auto epoch = startEpoch(seat, rendezvous.meet(store_, deadline, interrupt));
  try {
    epoch->session().awaitNeighbours(deadline, interrupt);
  } catch (...) {
    epoch->session().revoke(
        {Cause::kLeft, {options.rank}, concat("rank ", options.rank, " gave up joining")});
    throw;
  }
  rendezvous.commit();
  const std::lock_guard lock(mutex_);
  epoch_ = epoch;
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
  if (announced_) schedule(callback);
  if (!destroyed_) onBroken_.push_back(std::move(callback));
}

void World::announce(const control::Fate::Error& error) {
  logLine(LogLevel::kInfo, error->what());
  const std::lock_guard lock(mutex_);
  announced_ = error;
  for (const OnBroken& callback : onBroken_) schedule(callback);
}

void World::schedule(const OnBroken& callback) {
  runtime_.callbacks.post(this, [callback, error = announced_] { callback(*error); });
}

void World::abort(const std::string& reason) {
  if (runtime_.isInherited()) return;
  const auto current = epoch();
  const int rank = current->rank();
  current->session().revoke(
      {Cause::kAborted,
       {rank},
       concat("rank ", rank, " aborted it", reason.empty() ? "" : ": ", printable(reason))});
}

void World::destroy() {
  if (runtime_.isInherited()) return;
  const auto self = shared_from_this();
  std::vector<OnBroken> released;  // Outside the locks: they are user code.
  const std::lock_guard leaving(leaving_);
  if (destroyed_.exchange(true)) return;

  const auto last = epoch();
  last->leave(Clock::now());
  // The record names rank 0, who removes it. If that member cannot have, the others try.
  if (store_ && (last->rank() == 0 || last->fate().breakage() || last->fate().hasLeft(0))) {
    runLogged([&] { control::forgetWorld(std::move(store_), name_, last->view().members[0]); });
  }
  store_.reset();
  runtime_.remove(self);
  const std::lock_guard lock(mutex_);
  released.swap(onBroken_);
}

}  // namespace multiworld
