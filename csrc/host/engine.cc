#include "host/engine.h"

#include <algorithm>
#include <thread>

#include "base/timing.h"
#include "io/machine.h"

namespace multiworld::host {
namespace {

// Whether this process may use as many cores as there are members on its host.
bool hasCoresForAll(const control::Session& session) {
  const View& view = session.view();
  const auto local =
      std::ranges::count(view.members, view.members[session.rank()].host, &MemberInfo::host);
  return local <= usableCores();
}

collectives::Topology topologyOf(const View& view) {
  std::vector<uint64_t> hosts(view.members.size());
  std::ranges::transform(view.members, hosts.begin(), &MemberInfo::host);
  return collectives::Topology(hosts);
}

// This depends on the view alone, because every member must choose the same schedule.
collectives::Team teamOf(const control::Session& session, const collectives::Topology& topology) {
  const View& view = session.view();
  return {session.rank(), view.size(),
          topology.hosts() == 1 && std::ranges::all_of(view.members, &MemberInfo::sharesMemory),
          topology.isFlat() ? nullptr : &topology};
}

}  // namespace

Engine::Engine(std::shared_ptr<control::Session> session, Progress& progress)
    : session_(std::move(session)),
      progress_(progress),
      topology_(topologyOf(session_->view())),
      team_(teamOf(*session_, topology_)),
      hasCoresForAll_(hasCoresForAll(*session_)),
      ops_(*session_) {}

std::shared_ptr<Engine> Engine::create(std::shared_ptr<control::Session> session,
                                       Progress& progress) {
  std::shared_ptr<Engine> engine(new Engine(std::move(session), progress));
  engine->id_ = progress.add(engine);
  return engine;
}

Engine::~Engine() {
  ops_.leave();
  progress_.remove(id_);
}

OperationPtr Engine::run(collectives::Call call, Duration timeout, bool held) {
  auto collective = std::make_shared<CollectiveOp>(std::move(call), team_);
  collective->timeout = timeout;
  collective->held = held;
  const Lock lock = acquire();
  ops_.post(collective);
  advanceAndWake();
  return collective;
}

// This thread keeps the lock throughout, reads no event, and touches only the links of collectives.
// So whatever the Progress thread has set up to wake it stays in place, and it need not be called.
OperationPtr Engine::runSynchronous(collectives::Call call, Duration timeout) {
  auto collective = std::make_shared<CollectiveOp>(std::move(call), team_);
  collective->timeout = timeout;
  const Lock lock = acquire();
  const bool isAlone = !driven_ && !hasControlEvents_ && ops_.isIdle();
  ops_.post(collective);
  if (isAlone && !ops_.links().needsPolling() && (hasCoresForAll_ || spinBackoff_.shouldSpin())) {
    const bool succeeded = spin(*collective);
    spinBackoff_.onSpin(succeeded);
    if (succeeded) return collective;
  }
  advanceAndWake();
  return collective;
}

// With more members than cores on a host, a spinning waiter would occupy the core that its peer
// needs. But a launcher may also have pinned each member to a core of its own.
Duration Engine::spinTime() const {
  return hasCoresForAll_ || yieldPolicy_.hasCoreToItself() ? kSpinTime : Duration::zero();
}

// Returns whether the collective has succeeded. The clock is read only now and then, because that
// takes longer than a look at the links, and most small collectives end before the first reading.
bool Engine::spin(const Operation& collective) {
  constexpr int kPassesPerReading = 8;
  // A longer collective gains nothing here, and its caller may be holding the GIL.
  constexpr Duration kMostTime = 4 * kSpinTime;
  Time start = kNever;
  Time lastMoved = kNever;
  for (;;) {
    bool moved = false;
    for (int pass = 0; pass < kPassesPerReading; ++pass) {
      const bool advanced = ops_.advanceCollectives();
      if (collective.done()) return !collective.error();
      if (!advanced) cpuRelax();
      moved |= advanced;
    }
    const Time now = Clock::now();
    start = std::min(start, now);
    if (moved || start == now) lastMoved = now;
    if (now - lastMoved > kSpinTime || now - start > kMostTime || contenders_ > 0) return false;
  }
}

void Engine::post(const transport::MessagePtr& message, Duration timeout) {
  message->timeout = timeout;
  const Lock lock = acquire();
  ops_.post(message);
  advanceAndWake();
}

// serve() clears progressWatches_ before it tries the lock, and this reads it after unlocking. So
// an event that serve() could not handle meanwhile is raised again.
void Engine::postAll(std::span<const transport::MessagePtr> messages) {
  const int peer = messages.front()->peer;
  Lock lock = acquire();
  ops_.links().setCorked(peer, true);
  for (const transport::MessagePtr& message : messages) {
    message->isExpedited = true;
    ops_.post(message);
  }
  lastActive_ = Clock::now();
  const bool isIdle = advanceUntilIdle();
  ops_.links().setCorked(peer, false);
  if (driven_ || followers_ > 0) return advanceAndWake();

  const auto poller = isIdle ? ops_.prepareSleep() : nullptr;
  if (ops_.nextDeadline() < progressAlarm_) scheduleProgress();
  lock.unlock();
  if (!poller) return progress_.serveNow(id_);
  if (!progressWatches_.exchange(true)) progress_.serveOn(id_, poller->fd());
}

OperationPtr Engine::submit(std::span<Request> requests, SubmitOptions options) {
  MULTIWORLD_ASSERT(requests.size() == 1);
  if (auto* const collective = std::get_if<Collective>(requests.data())) {
    if (options.synchronous && !options.held) {
      return runSynchronous(std::move(collective->call), options.timeout);
    }
    return run(std::move(collective->call), options.timeout, options.held);
  }
  const auto& [outgoing, peer, tag, dtype, buffer] = std::get<Transfer>(requests[0]);
  auto message = std::make_shared<transport::Message>(outgoing, peer, tag, dtype, buffer);
  message->timeout = options.timeout;
  if (!options.held) post(message, options.timeout);
  return message;
}

void Engine::resume(const OperationPtr& operation) {
  if (const auto message = std::dynamic_pointer_cast<transport::Message>(operation)) {
    return post(message, message->timeout);
  }
  const Lock lock = acquire();
  dynamic_cast<CollectiveOp&>(*operation).held = false;
  advanceAndWake();
}

bool Engine::cancel(Operation& operation) {
  auto* const message = dynamic_cast<transport::Message*>(&operation);
  if (message == nullptr) return false;
  const Lock lock = acquire();
  const bool cancelled = ops_.cancel(*message);
  advanceAndWake();
  return cancelled;
}

bool Engine::wait(const OperationPtr& operation, Time until) {
  return operation->done() || waitFor([&operation] { return operation->done(); }, until, operation);
}

void Engine::expedite(Operation& operation) {
  // A second request matters only if other calls have since left work for the next tick.
  if (!operation.isExpedited.exchange(true) || progressScheduled_) progress_.serveNow(id_);
}

bool Engine::waitAny(std::span<const OperationPtr> operations, Time until) {
  return waitFor([operations] { return std::ranges::any_of(operations, &Operation::done); }, until);
}

std::vector<int> Engine::probe(int tag) {
  const Lock lock = acquire();
  if (!driven_) {
    if (ops_.links().needsPolling()) ops_.links().pollEvents();
    advanceAndWake();
  }
  return ops_.probe(tag);
}

bool Engine::poll(const Operation& operation) {
  if (operation.done() || driven_) return operation.done();
  if (const Lock lock(mutex_, std::try_to_lock); lock && !driven_) {
    if (ops_.links().needsPolling()) ops_.links().pollEvents();
    advanceAndWake();
  }
  return operation.done();
}

void Engine::flush(Time since) {
  const auto isOver = [&] {
    return !ops_.hasOutgoingWork() || Clock::now() > std::max(since, lastActive_) + kLeaveTimeout;
  };
  while (!waitFor(isOver, deadlineIn(kInterruptPeriod)) && Clock::now() < since + kFlushTimeout) {
  }
}

void Engine::failPendingIfEnded() {
  if (!session_->status().ended()) return;
  const Lock lock = acquire();
  hasControlEvents_ = true;
  advanceAndWake();
}

void Engine::leave() {
  const Lock lock = acquire();
  ops_.leave();
  served_.notify_all();
}

Stats Engine::stats() {
  const Lock lock = acquire();
  return {recorder().count(), session_->collectivesCalled(), ops_.links().traffic(),
          recorder().recent()};
}

std::vector<OperationPtr> Engine::pending() {
  const Lock lock = acquire();
  std::vector<OperationPtr> operations = ops_.pending();
  std::erase_if(operations, [](const auto& operation) { return operation->done(); });
  return operations;
}

void Engine::onLink(control::LinkEnd end) {
  ops_.links().deliver(std::move(end));
  onStatusChange();
}

void Engine::onStatusChange() {
  hasControlEvents_ = true;
  ops_.links().wake();
  if (!driven_) progress_.serveNow(id_);  // A departing driver calls scheduleProgress().
}

// A std::mutex is not fair: a thread that unlocks and relocks it in a loop can starve the others.
// So contenders count themselves here, and the driver and the Progress thread make way for them.
Engine::Lock Engine::acquire() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    ++contenders_;
    lock.lock();
    --contenders_;
  }
  return lock;
}

void Engine::yieldLock(Lock& lock) {
  if (contenders_ == 0) return;
  lock.unlock();
  constexpr int kMostYields = 1000;
  for (int yields = 0; contenders_ > 0 && yields < kMostYields; ++yields) std::this_thread::yield();
  lock = acquire();
}

bool Engine::advance() {
  const bool hadEvents = hasControlEvents_ && hasControlEvents_.exchange(false);
  if (hadEvents) ops_.applyControlEvents();
  const bool moved = ops_.advance() || hadEvents;
  if (moved && followers_ > 0) served_.notify_all();
  return moved;
}

// Acts on a caller's change at once, and wakes the thread that will continue the work.
void Engine::advanceAndWake() {
  advance();
  lastActive_ = Clock::now();
  if (followers_ > 0) served_.notify_all();
  if (driverAsleep_) ops_.links().wake();
  scheduleProgress();
}

// Returns false if it had to stop early, because its time slice was over or the lock was wanted.
bool Engine::advanceUntilIdle() {
  const Time start = Clock::now();
  while (advance()) {
    lastActive_ = Clock::now();
    if (lastActive_ - start > kProgressTimeSlice || contenders_ > 0) return false;
  }
  return true;
}

// serve() clears progressScheduled_ and then reads driven_. A driver clears driven_ and then calls
// this. So at least one of them sees that the engine needs the Progress thread.
void Engine::scheduleProgress() {
  if (!driven_ && !progressScheduled_ && !progressScheduled_.exchange(true))
    progress_.serveSoon(id_);
}

bool Engine::waitFor(const auto& isDone, Time until, const OperationPtr& awaited) {
  Lock lock = acquire();
  if (driven_) {
    ++followers_;
    served_.wait_until(lock, until, [&] { return isDone() || !driven_; });
    --followers_;
  }
  if (!driven_ && !isDone()) {
    driven_ = true;
    drive(lock, isDone, until, awaited);
    driven_ = false;
    if (followers_ > 0) served_.notify_all();
    scheduleProgress();
  }
  return isDone();
}

void Engine::drive(Lock& lock, const auto& isDone, Time until, const OperationPtr& awaited) {
  for (;;) {
    if (ops_.links().needsPolling()) ops_.links().pollEvents();
    const bool moved = advance();
    if (isDone()) return;

    const Time now = Clock::now();
    if (moved) lastActive_ = now;
    ops_.checkDeadlines(now);
    if (now >= until) return;

    if (moved || now - lastActive_ < spinTime()) {
      yieldLock(lock);
      cpuRelax();
    } else if (now - lastActive_ < kYieldTime && yieldPolicy_.shouldYield(now)) {
      lock.unlock();
      std::this_thread::yield();
      lock = acquire();
      yieldPolicy_.onYield(now, Clock::now());
    } else {
      if (awaited) ops_.waits().onSleep(awaited, until);
      sleep(lock, std::min(until, ops_.nextDeadline()));
    }
    if (isDone()) return;
  }
}

// No other thread may read the poller between prepareSleep() and the wait, or it could take the
// event that should wake this one.
void Engine::sleep(Lock& lock, Time until) {
  const std::shared_ptr<Poller> poller = ops_.prepareSleep();
  if (!poller || hasControlEvents_) {
    lastActive_ = Clock::now();
    served_.notify_all();
    return;
  }
  Poller::Events buffer;
  driverAsleep_ = true;
  lock.unlock();
  const auto events = poller->wait(buffer, millisecondsUntil(until));
  lock = acquire();
  driverAsleep_ = false;
  ops_.links().dispatch(events);
}

Time Engine::serve() {
  progressScheduled_ = false;
  progressWatches_ = false;
  if (driven_) return kNever;
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || driven_) {
    scheduleProgress();
    return kNever;
  }

  progressAlarm_ = kNever;
  ops_.links().pollEvents();
  const bool isIdle = advanceUntilIdle();
  const Time now = Clock::now();
  ops_.checkDeadlines(now);
  if (ops_.ended() || ops_.isUnused()) return kNever;
  if (contenders_ > 0) {
    scheduleProgress();
    return kNever;
  }
  const auto poller = isIdle ? ops_.prepareSleep() : nullptr;
  if (!poller) return now;
  progressWatches_ = true;
  progress_.serveOn(id_, poller->fd());
  return progressAlarm_ = ops_.nextDeadline();
}

}  // namespace multiworld::host
