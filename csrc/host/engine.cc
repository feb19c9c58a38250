#include "host/engine.h"

#include <algorithm>
#include <thread>

#include "base/timing.h"
#include "io/machine.h"

namespace multiworld::host {
namespace {

// Where members outnumber cores, a spinner holds the very core that its peer needs.
Duration spinTimeFor(const control::Session& session) {
  const View& view = session.view();
  const auto local =
      std::ranges::count(view.members, view.members[session.rank()].host, &MemberInfo::host);
  return local <= usableCores() ? kSpinTime : Duration::zero();
}

// From the view alone, since every member must choose the same schedule.
collectives::Team teamOf(const control::Session& session) {
  const View& view = session.view();
  return {session.rank(), view.size(),
          std::ranges::all_of(view.members, [&](const MemberInfo& info) {
            return info.sharesMemory && info.host == view.members[0].host;
          })};
}

}  // namespace

Engine::Engine(std::shared_ptr<control::Session> session, Progress& progress)
    : session_(std::move(session)),
      progress_(progress),
      team_(teamOf(*session_)),
      spinTime_(spinTimeFor(*session_)),
      ops_(*session_) {}

std::shared_ptr<Engine> Engine::create(std::shared_ptr<control::Session> session,
                                       Progress& progress) {
  std::shared_ptr<Engine> engine(new Engine(std::move(session), progress));
  engine->id_ = progress.add(engine);
  return engine;
}

Engine::~Engine() {
  ops_.leave();
  progress_.withdraw(id_);
}

std::shared_ptr<Operation> Engine::run(collectives::Call call, Duration timeout, bool held) {
  auto collective = std::make_shared<Collective>(std::move(call), team_);
  collective->timeout = timeout;
  collective->held = held;
  const Lock lock = acquire();
  ops_.post(collective);
  afterChange();
  return collective;
}

void Engine::post(const transport::MessagePtr& message, Duration timeout) {
  message->timeout = timeout;
  const Lock lock = acquire();
  ops_.post(message);
  afterChange();
}

void Engine::release(Operation& collective) {
  const Lock lock = acquire();
  dynamic_cast<Collective&>(collective).held = false;
  afterChange();
}

bool Engine::cancel(transport::Message& receive) {
  const Lock lock = acquire();
  const bool cancelled = ops_.cancel(receive);
  afterChange();
  return cancelled;
}

bool Engine::wait(const Operation& operation, Time until) {
  return operation.done() || waitFor([&operation] { return operation.done(); }, until);
}

bool Engine::waitAny(std::span<const std::shared_ptr<Operation>> operations, Time until) {
  return waitFor([operations] { return std::ranges::any_of(operations, &Operation::done); }, until);
}

std::vector<int> Engine::probe(int tag) {
  const Lock lock = acquire();
  if (!driven_) {
    if (ops_.links().hasTcp()) ops_.links().harvest();
    afterChange();
  }
  return ops_.probe(tag);
}

bool Engine::poll(const Operation& operation) {
  if (operation.done() || driven_) return operation.done();
  if (const Lock lock(mutex_, std::try_to_lock); lock && !driven_) {
    if (ops_.links().hasTcp()) ops_.links().harvest();
    afterChange();
  }
  return operation.done();
}

void Engine::flush(Time since) {
  const auto isOver = [&] {
    return !ops_.owesPeers() || Clock::now() > std::max(since, lastActive_) + kLeaveTimeout;
  };
  while (!waitFor(isOver, deadlineIn(kInterruptPeriod)) && Clock::now() < since + kFlushTimeout) {
  }
}

void Engine::settle() {
  if (!session_->status().ended()) return;
  const Lock lock = acquire();
  hasNews_ = true;
  afterChange();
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

std::vector<std::shared_ptr<Operation>> Engine::pending() {
  const Lock lock = acquire();
  std::vector<std::shared_ptr<Operation>> operations = ops_.pending();
  std::erase_if(operations, [](const auto& operation) { return operation->done(); });
  return operations;
}

void Engine::onLink(control::LinkEnd end) {
  ops_.links().deliver(std::move(end));
  onStatusChange();
}

void Engine::onStatusChange() {
  hasNews_ = true;
  ops_.links().wake();
  if (!driven_) progress_.serveNow(id_);  // A driver that is just leaving calls keepServed().
}

// A mutex lets a thread that unlocks and locks again keep it for ever, so a driver or the Progress
// thread steps aside for those who announce themselves here.
Engine::Lock Engine::acquire() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    ++contenders_;
    lock.lock();
    --contenders_;
  }
  return lock;
}

void Engine::letOthersIn(Lock& lock) {
  if (contenders_ == 0) return;
  lock.unlock();
  constexpr int kMostYields = 1000;
  for (int yields = 0; contenders_ > 0 && yields < kMostYields; ++yields) std::this_thread::yield();
  lock = acquire();
}

bool Engine::advance() {
  const bool hadNews = hasNews_ && hasNews_.exchange(false);
  if (hadNews) ops_.absorbNews();
  const bool moved = ops_.advance() || hadNews;
  if (moved && followers_ > 0) served_.notify_all();
  return moved;
}

// Starts what a caller has changed, and tells whoever carries it on.
void Engine::afterChange() {
  advance();
  lastActive_ = Clock::now();
  if (followers_ > 0) served_.notify_all();
  if (driverAsleep_) ops_.links().wake();
  keepServed();
}

// serve() clears servedSoon_ and then reads driven_; a driver clears driven_ and then comes here.
// So an engine is never left to nobody.
void Engine::keepServed() {
  if (!driven_ && !servedSoon_ && !servedSoon_.exchange(true)) progress_.serveSoon(id_);
}

bool Engine::waitFor(const auto& isDone, Time until) {
  Lock lock = acquire();
  if (driven_) {
    ++followers_;
    served_.wait_until(lock, until, [&] { return isDone() || !driven_; });
    --followers_;
  }
  if (!driven_ && !isDone()) {
    driven_ = true;
    drive(lock, isDone, until);
    driven_ = false;
    if (followers_ > 0) served_.notify_all();
    keepServed();
  }
  return isDone();
}

void Engine::drive(Lock& lock, const auto& isDone, Time until) {
  for (;;) {
    if (ops_.links().hasTcp()) ops_.links().harvest();
    const bool moved = advance();
    if (isDone()) return;

    const Time now = Clock::now();
    if (moved) lastActive_ = now;
    ops_.checkDeadlines(now);
    if (now >= until) return;

    if (moved || now - lastActive_ < spinTime_) {
      letOthersIn(lock);
      relaxCore();
    } else if (now - lastActive_ < kYieldTime && yieldPolicy_.pays(now)) {
      lock.unlock();
      std::this_thread::yield();
      lock = acquire();
      yieldPolicy_.onYield(now, Clock::now());
    } else {
      sleep(lock, std::min(until, ops_.nextDeadline()));
    }
    if (isDone()) return;
  }
}

// Nobody harvests between prepareSleep() and the wait, or a wake-up could be lost.
void Engine::sleep(Lock& lock, Time until) {
  const std::shared_ptr<Poller> poller = ops_.prepareSleep();
  if (!poller || hasNews_) {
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
  servedSoon_ = false;
  if (driven_) return kNever;
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || driven_) {
    keepServed();
    return kNever;
  }

  const Time start = Clock::now();
  Time now = start;
  ops_.links().harvest();
  while (advance()) {
    lastActive_ = now = Clock::now();
    if (now - start > kProgressTurn || contenders_ > 0) break;
  }
  ops_.checkDeadlines(now);
  if (ops_.ended() || ops_.isUnused()) return kNever;
  if (contenders_ > 0) {
    keepServed();
    return kNever;
  }
  const auto poller = now - start > kProgressTurn ? nullptr : ops_.prepareSleep();
  if (!poller) return now;
  progress_.serveOn(id_, poller->fd());
  return ops_.nextDeadline();
}

}  // namespace multiworld::host
