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
      std::ranges::count(view.members, view.members[session.rank()].host, &Card::host);
  return local <= usableCores() ? kSpinTime : Duration::zero();
}

// From the view alone, since every member must choose the same schedule.
collectives::Team teamOf(const control::Session& session) {
  const View& view = session.view();
  return {session.rank(), view.size(), std::ranges::all_of(view.members, [&](const Card& card) {
            return card.sharesMemory && card.host == view.members[0].host;
          })};
}

}  // namespace

Engine::Engine(std::shared_ptr<control::Session> session, Progress& progress)
    : session_(std::move(session)),
      progress_(progress),
      team_(teamOf(*session_)),
      spinTime_(spinTimeFor(*session_)),
      exchange_(*session_) {}

std::shared_ptr<Engine> Engine::create(std::shared_ptr<control::Session> session,
                                       Progress& progress) {
  std::shared_ptr<Engine> engine(new Engine(std::move(session), progress));
  engine->id_ = progress.enrol(engine);
  return engine;
}

Engine::~Engine() {
  exchange_.leave();
  progress_.withdraw(id_);
}

std::shared_ptr<Operation> Engine::run(collectives::Call call, Duration timeout, bool held) {
  auto collective = std::make_shared<Collective>(std::move(call), team_);
  collective->timeout = timeout;
  collective->held = held;
  const Lock lock = acquire();
  exchange_.post(collective);
  afterChange();
  return collective;
}

void Engine::post(const transport::MessagePtr& message, Duration timeout) {
  message->timeout = timeout;
  const Lock lock = acquire();
  exchange_.post(message);
  afterChange();
}

void Engine::release(Operation& collective) {
  const Lock lock = acquire();
  dynamic_cast<Collective&>(collective).held = false;
  afterChange();
}

bool Engine::cancel(transport::Message& receive) {
  const Lock lock = acquire();
  const bool cancelled = exchange_.cancel(receive);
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
    if (exchange_.links().hasTcp()) exchange_.links().harvest();
    afterChange();
  }
  return exchange_.probe(tag);
}

bool Engine::poll(const Operation& operation) {
  if (operation.done() || driven_) return operation.done();
  if (const Lock lock(mutex_, std::try_to_lock); lock && !driven_) {
    if (exchange_.links().hasTcp()) exchange_.links().harvest();
    afterChange();
  }
  return operation.done();
}

void Engine::flush(Time since) {
  const auto isOver = [&] {
    return !exchange_.owesPeers() ||
           Clock::now() > std::max(since, lastActive_) + kFarewellPatience;
  };
  while (!waitFor(isOver, deadlineIn(kInterruptPeriod)) && Clock::now() < since + kFlushPatience) {
  }
}

void Engine::settle() {
  if (!session_->fate().ended()) return;
  const Lock lock = acquire();
  hasNews_ = true;
  afterChange();
}

void Engine::leave() {
  const Lock lock = acquire();
  exchange_.leave();
  served_.notify_all();
}

Stats Engine::stats() {
  const Lock lock = acquire();
  return {history().count(), session_->collectivesCalled(), exchange_.links().traffic(),
          history().recent()};
}

std::vector<std::shared_ptr<Operation>> Engine::pending() {
  const Lock lock = acquire();
  std::vector<std::shared_ptr<Operation>> operations = exchange_.pending();
  std::erase_if(operations, [](const auto& operation) { return operation->done(); });
  return operations;
}

void Engine::onLink(control::LinkEnd end) {
  exchange_.links().deliver(std::move(end));
  onFate();
}

void Engine::onFate() {
  hasNews_ = true;
  exchange_.links().wake();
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
  if (hadNews) exchange_.absorbNews();
  const bool moved = exchange_.advance() || hadNews;
  if (moved && followers_ > 0) served_.notify_all();
  return moved;
}

// Starts what a caller has changed, and tells whoever carries it on.
void Engine::afterChange() {
  advance();
  lastActive_ = Clock::now();
  if (followers_ > 0) served_.notify_all();
  if (driverAsleep_) exchange_.links().wake();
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
    if (exchange_.links().hasTcp()) exchange_.links().harvest();
    const bool moved = advance();
    if (isDone()) return;

    const Time now = Clock::now();
    if (moved) lastActive_ = now;
    exchange_.checkDeadlines(now);
    if (now >= until) return;

    if (moved || now - lastActive_ < spinTime_) {
      letOthersIn(lock);
      relaxCore();
    } else if (now - lastActive_ < kYieldTime && yielder_.pays(now)) {
      lock.unlock();
      std::this_thread::yield();
      lock = acquire();
      yielder_.onYield(now, Clock::now());
    } else {
      sleep(lock, std::min(until, exchange_.nextDeadline()));
    }
    if (isDone()) return;
  }
}

// Nobody harvests between prepareSleep() and the wait, or a wake-up could be lost.
void Engine::sleep(Lock& lock, Time until) {
  const std::shared_ptr<Poller> poller = exchange_.prepareSleep();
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
  exchange_.links().dispatch(events);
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
  exchange_.links().harvest();
  while (advance()) {
    lastActive_ = now = Clock::now();
    if (now - start > kProgressTurn || contenders_ > 0) break;
  }
  exchange_.checkDeadlines(now);
  if (exchange_.ended() || exchange_.isUnused()) return kNever;
  if (contenders_ > 0) {
    keepServed();
    return kNever;
  }
  const auto poller = now - start > kProgressTurn ? nullptr : exchange_.prepareSleep();
  if (!poller) return now;
  progress_.serveOn(id_, poller->fd());
  return exchange_.nextDeadline();
}

}  // namespace multiworld::host
