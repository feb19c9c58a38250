#include "control/clerk.h"

#include <algorithm>
#include <condition_variable>
#include <future>

#include "base/log.h"
#include "base/thread.h"
#include "base/timing.h"
#include "control/record.h"

namespace multiworld::control {
namespace {

// A record that stays behind is harmless, and the store may well have gone with the world.
void tryToErase(Store& store, const std::string& world, const Card& founder) {
  try {
    eraseRecord(store, world, founder);
  } catch (const std::exception& error) {
    logLine(LogLevel::kDebug,
            concat("the record of world ", quote(world), " stays in its store: ", error.what()));
  }
}

}  // namespace

struct Clerk::Desk {
  Desk(const Seat& seat, std::function<void(Report)> onReport)
      : loop(seat.plane().loop),
        world(seat.world()),
        card(seat.card()),
        onReport(std::move(onReport)) {}

  Report visit(Store& store, const std::optional<std::string>& outdated) const {
    try {
      if (outdated) store.replace(recordKey(world), *outdated, encodeRecord(card));
      return {store.read(recordKey(world)), {}, false};
    } catch (const JoinError& error) {
      return {std::nullopt, error.what(), true};
    } catch (const std::exception& error) {
      return {std::nullopt, error.what(), false};
    }
  }

  void work(std::shared_ptr<Store> store) {
    const Time start = Clock::now();
    bool wrote = false;
    auto lock = loop.lock();
    while (onReport) {
      const auto outdated = std::exchange(toReplace, std::nullopt);
      wrote = wrote || outdated;
      lock.unlock();
      Report report = visit(*store, outdated);
      lock.lock();
      if (onReport) onReport(std::move(report));
      const Duration pause =
          std::clamp((Clock::now() - start) / 10, kShortestStorePause, kLongestStorePause);
      changed.wait_for(lock, pause, [this] { return !onReport || toReplace; });
    }
    const bool erase = withdraw && wrote;
    lock.unlock();
    if (erase) tryToErase(*store, world, card);
    store->rest();
    store.reset();
    lock.lock();
    finished = true;
    changed.notify_all();
  }

  EventLoop& loop;
  const std::string world;
  const Card card;

  // Guarded by the loop's lock.
  std::function<void(Report)> onReport;  // Empty once stopped.
  std::optional<std::string> toReplace;
  bool withdraw = false;
  bool finished = false;
  std::condition_variable changed;
};

Clerk::Clerk(const Seat& seat, std::shared_ptr<Store> store, std::function<void(Report)> onReport)
    : desk_(std::make_shared<Desk>(seat, std::move(onReport))) {
  startThread("mw-store",
              [desk = desk_, store = std::move(store)]() mutable { desk->work(std::move(store)); });
}

void Clerk::replace(const std::string& record) {
  desk_->toReplace = record;
  desk_->changed.notify_all();
}

void Clerk::stop(bool withdraw) {
  if (!desk_->onReport) return;
  desk_->onReport = nullptr;
  desk_->withdraw = withdraw;
  desk_->changed.notify_all();
}

void Clerk::await(EventLoop::Lock& lock) {
  desk_->changed.wait_for(lock, kFarewellPatience, [this] { return desk_->finished; });
}

void forgetWorld(std::shared_ptr<Store> store, const std::string& world, const Card& founder) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  startThread("mw-store", [=, store = std::move(store)]() mutable {
    tryToErase(*store, world, founder);
    store.reset();
    done->set_value();
  });
  finished.wait_for(kFarewellPatience);
}

}  // namespace multiworld::control
