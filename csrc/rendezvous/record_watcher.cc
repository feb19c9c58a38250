#include "rendezvous/record_watcher.h"

#include <algorithm>
#include <condition_variable>

#include "base/log.h"
#include "base/thread.h"
#include "base/timing.h"
#include "control/liveness_probe.h"
#include "store/store_worker.h"

namespace multiworld::rendezvous {

struct RecordWatcher::Desk {
  Desk(const control::LocalMember& localMember, std::function<void(const Report&)> onReport)
      : loop(localMember.plane().loop),
        world(localMember.world()),
        ownRecord(
            store::WorldRecord{store::WorldRecord::State::kForming, localMember.info()}.encode()),
        probe(localMember),
        onReport(std::move(onReport)) {}

  Report visit(store::Store& store, const std::optional<std::string>& outdated) {
    try {
      std::unique_lock turn(store.mutex);
      if (outdated) store.replace(store::recordKey(world), *outdated, ownRecord);
      Report report{.bytes = store.read(store::recordKey(world))};
      if (outdated && !standalone) standalone = store.isStandalone();
      report.standalone = standalone.value_or(false);
      turn.unlock();
      report.record = store::WorldRecord::decode(report.bytes);
      // Members that do not answer count as dead, or a frozen one could hold a name for ever.
      report.alive = report.record && report.record->view &&
                     probe.run(*report.record->view) == control::LivenessProbe::Result::kAlive;
      return report;
    } catch (const JoinError& error) {
      return {error.what(), true};
    } catch (const std::exception& error) {
      return {error.what(), false};
    }
  }

  void tidy(store::Store& store, bool erase) const {
    const std::lock_guard turn(store.mutex);
    try {
      if (erase && store.isReachable()) store::eraseRecord(store, world, ownRecord);
    } catch (const std::exception& error) {  // A record that stays behind is harmless.
      logLine(LogLevel::kDebug, concat("world ", quote(world), ": ", error.what()));
    }
    store.onIdle();
  }

  void work(std::shared_ptr<store::Store> store) {
    const Time start = Clock::now();
    bool wrote = false;
    auto lock = loop.lock();
    while (onReport) {
      const auto outdated = std::exchange(toReplace, std::nullopt);
      wrote = wrote || outdated;
      lock.unlock();
      const Report report = visit(*store, outdated);
      lock.lock();
      if (onReport) onReport(report);
      const bool forming =
          report.record && report.record->state == store::WorldRecord::State::kForming;
      const Duration pause =
          std::clamp((Clock::now() - start) / 10,
                     forming ? kFormingPollInterval : kMinStorePollInterval, kMaxStorePollInterval);
      changed.wait_for(lock, pause, [this] { return !onReport || toReplace; });
    }
    const bool erase = withdraw && wrote;
    lock.unlock();
    tidy(*store, erase);
    store.reset();
    lock.lock();
    finished = true;
    changed.notify_all();
  }

  EventLoop& loop;
  const std::string world;
  const std::string ownRecord;
  const control::LivenessProbe probe;
  std::optional<bool> standalone;  // The working thread's.

  // Guarded by the loop's lock.
  std::function<void(const Report&)> onReport;  // Empty once stopped.
  std::optional<std::string> toReplace;
  bool withdraw = false;
  bool finished = false;
  std::condition_variable changed;
};

RecordWatcher::RecordWatcher(const control::LocalMember& localMember,
                             std::shared_ptr<store::Store> store,
                             std::function<void(const Report&)> onReport)
    : desk_(std::make_shared<Desk>(localMember, std::move(onReport))), hosted_(store->hosted) {
  startThread("mw-store",
              [desk = desk_, store = std::move(store)]() mutable { desk->work(std::move(store)); });
}

void RecordWatcher::replace(const std::string& bytes) {
  desk_->toReplace = bytes;
  desk_->changed.notify_all();
}

void RecordWatcher::stop(bool withdraw) {
  if (!desk_->onReport) return;
  desk_->onReport = nullptr;
  desk_->withdraw = withdraw;
  desk_->changed.notify_all();
}

void RecordWatcher::await(EventLoop::Lock& lock) {
  store::awaitStoreWorker(
      lock, desk_->changed, [this] { return desk_->finished; }, [this] { return hosted_->load(); });
}

}  // namespace multiworld::rendezvous
