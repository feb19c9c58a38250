#include "rendezvous/record_watcher.h"

#include <algorithm>

#include "base/timing.h"
#include "store/tcp_store_client.h"

namespace multiworld::rendezvous {

using store::Store;
using store::StoreWorker;
using store::WorldRecord;

namespace {

// Members that do not answer count as dead, or a frozen one could hold the name forever. The wait
// for them ends early if the record stops naming them: another joiner has then waited long enough.
RecordWatcher::Report inspectRecord(Store& store, StoreWorker& worker, const std::string& key,
                                    const control::LivenessProbe& probe) {
  for (;;) {
    RecordWatcher::Report report{.bytes = store.read(key)};
    report.record = WorldRecord::decode(report.bytes);
    if (!report.record || !report.record->view) return report;
    const View& view = *report.record->view;
    const auto isObsolete = [&] {
      const std::lock_guard calling(store.mutex);
      const auto current = WorldRecord::decode(store.read(key));
      return !current || !current->view || *current->view != view;
    };
    std::optional<bool> alive;
    worker.waitForPeers([&] { alive = probe.isAnyAlive(view, isObsolete); });
    report.alive = alive.value_or(false);
    if (alive) return report;
  }
}

}  // namespace

RecordWatcher::RecordWatcher(const control::LocalMember& localMember, std::shared_ptr<Store> store,
                             std::function<void(const Report&)> onReport, bool asksIfStandalone)
    : world_(localMember.world()),
      ownRecord_(WorldRecord{WorldRecord::State::kForming, localMember.info()}.encode()),
      probe_(localMember),
      worker_(std::make_shared<StoreWorker>(localMember.plane().loop, world_, std::move(store))),
      asksIfStandalone_(asksIfStandalone),
      onReport_(std::move(onReport)) {
  worker_->schedule(pollTask());
}

void RecordWatcher::replace(const std::string& bytes) {
  if (!onReport_) return;
  triedToReplace_ = true;
  worker_->post(pollTask(Write{bytes, ownRecord_}));
}

void RecordWatcher::query(const std::string& bytes) {
  if (onReport_) worker_->post(pollTask(Write{bytes, store::queriedRecord(bytes)}));
}

void RecordWatcher::stop(bool erase) {
  if (!std::exchange(onReport_, nullptr)) return;
  worker_->close();
  if (!erase || !triedToReplace_) return;
  runLogged([this] {
    worker_->post([world = world_, ownRecord = ownRecord_](Store& store) {
      if (store.isReachable()) store::eraseRecord(store, world, ownRecord);
      return nullptr;
    });
  });
}

// The task may outlive this object, so only its completion dereferences `this`.
StoreWorker::Task RecordWatcher::pollTask(std::optional<Write> write) {
  // The first read asks too, since the world may form before a replace() is reported.
  const bool asksIfStandalone = asksIfStandalone_ && (!hasRead_ || write);
  return [this, worker = worker_.get(), key = store::recordKey(world_), probe = probe_,
          asksIfStandalone, write = std::move(write)](Store& store) {
    Report report;
    try {
      if (write) store.replace(key, write->expected, write->desired);
      report = inspectRecord(store, *worker, key, probe);
      report.standalone = asksIfStandalone && store.isStandalone();
    } catch (const JoinError& error) {
      report = {error.what(), true};
    } catch (const store::TcpStoreClient::Unreachable& error) {
      report = {error.what(), false, true};
    } catch (const std::exception& error) {
      report = {error.what(), false};
    }
    return [this, report]() mutable { onPolled(std::move(report)); };
  };
}

void RecordWatcher::onPolled(Report report) {
  hasRead_ = hasRead_ || report.error.empty();
  const bool forming = report.record && report.record->state == WorldRecord::State::kForming;
  const Duration minInterval = forming ? kFormingPollInterval : kMinStorePollInterval;
  worker_->schedule(pollTask(),
                    std::clamp((Clock::now() - start_) / 10, minInterval, kMaxStorePollInterval));
  report.standalone = standalone_ = standalone_ || report.standalone;
  onReport_(report);
}

}  // namespace multiworld::rendezvous
