#include "nccl/watchdog.h"

#include <algorithm>
#include <utility>

#include "base/per_process.h"
#include "nccl/limits.h"

namespace multiworld::nccl {
namespace {

struct WatchdogSlot {
  std::once_flag created;
  std::atomic<Watchdog*> watchdog = nullptr;
};

}  // namespace

Watchdog* Watchdog::existing() {
  return perProcess<WatchdogSlot>->watchdog;
}

Watchdog& Watchdog::get() {
  WatchdogSlot& slot = *perProcess<WatchdogSlot>;
  std::call_once(slot.created, [&] { slot.watchdog = new Watchdog; });
  return *slot.watchdog;
}

void Watchdog::add(std::shared_ptr<Engine> engine) {
  const std::lock_guard lock(mutex_);
  start("mw-nccl-watch", &Engine::watch, watching_);
  start("mw-nccl-poll", &Engine::pollDevice, polling_);
  engines_.push_back(std::move(engine));
  ++wakes_;
  changed_.notify_all();
}

void Watchdog::start(const char* name, void (Engine::*visit)(), bool& running) {
  if (running) return;
  startThread(name, [this, visit, &running] {
    run(visit);
    const std::lock_guard lock(mutex_);
    running = false;
    changed_.notify_all();
  });
  running = true;
}

void Watchdog::remove(const Engine& engine) {
  const std::lock_guard lock(mutex_);
  std::erase_if(engines_, [&engine](const auto& held) { return held.get() == &engine; });
  changed_.notify_all();
}

std::vector<std::shared_ptr<Engine>> Watchdog::engines() {
  const std::lock_guard lock(mutex_);
  return engines_;
}

// No wakeup is lost: a watchdog thread sets its flag before it checks for work, and a caller adds
// its work before it reads the flag, so at least one of them sees the other's write.
void Watchdog::onTask() {
  ++tasks_;
  if (idle_ && idle_.exchange(false)) wake();
}

void Watchdog::expedite(Task& task) {
  ++expedited_;
  task.whenDone([this] { --expedited_; });
  if (backingOff_ && backingOff_.exchange(false)) wake();
}

void Watchdog::wake() {
  const std::lock_guard lock(mutex_);
  ++wakes_;
  changed_.notify_all();
}

bool Watchdog::hasKernelsOn(int device) {
  return std::ranges::any_of(engines(), [device](const auto& engine) {
    return engine->device() == device && engine->hasKernels();
  });
}

void Watchdog::stop() {
  const auto all = engines();
  const Time start = Clock::now();
  for (const auto& engine : all) engine->flush(start);
  for (const auto& engine : all) engine->onExit(start);

  std::unique_lock lock(mutex_);
  stopped_ = true;
  ++wakes_;
  changed_.notify_all();
  changed_.wait_for(lock, kExitTimeout, [this] {
    return !watching_ && !polling_ && std::ranges::none_of(engines_, &Engine::isTearingDown);
  });
}

void Watchdog::run(void (Engine::*visit)()) {
  Time lastBusy;
  Duration period = kBusyPeriod;
  for (uint64_t tasksSeen = 0; !stopped_;) {
    for (const auto& engine : engines()) {
      if (!engine->isIdle()) lastBusy = Clock::now();
      runLogged([&] { (*engine.*visit)(); });
    }

    std::unique_lock lock(mutex_);
    const uint64_t tasks = tasks_;
    const bool isCallRateHigh =
        std::cmp_greater(tasks - std::exchange(tasksSeen, tasks), period / kBusyPeriod);
    if (isCallRateHigh) {
      lastBusy = Clock::now();
      backingOff_ = true;
      period = expedited_ == 0 ? std::min(2 * period, kMaxBusyPeriod) : kBusyPeriod;
    } else if (Clock::now() > lastBusy + kWatchdogLinger) {
      idle_ = true;
      period = std::ranges::all_of(engines_, &Engine::isIdle) ? kIdlePeriod : kBusyPeriod;
    } else {
      period = kBusyPeriod;
    }
    const auto isWoken = [this, seen = wakes_] { return wakes_ != seen || stopped_; };
    changed_.wait_until(lock, engines_.empty() ? kNever : deadlineIn(period), isWoken);
  }
}

}  // namespace multiworld::nccl
