#include "control/record_publisher.h"

#include <condition_variable>
#include <deque>

#include "base/log.h"
#include "base/thread.h"
#include "control/liveness_probe.h"
#include "io/socket.h"
#include "store/store_worker.h"
#include "store/world_record.h"

namespace multiworld::control {
namespace {

// A compare-and-set fails only when someone else's has just succeeded.
constexpr int kMostAttempts = 16;

bool isOf(const std::optional<store::WorldRecord>& record, uint64_t generation) {
  return record && record->generation() == generation;
}

}  // namespace

struct RecordPublisher::Desk : std::enable_shared_from_this<Desk> {
  // Runs without the lock, and returns what to do under it.
  using Job = std::function<std::function<void()>()>;

  Desk(const LocalMember& localMember, std::shared_ptr<store::Store> store)
      : plane(localMember.plane()),
        loop(plane.loop),
        world(localMember.world()),
        probe(localMember),
        hosted(store->hosted),
        store(std::move(store)) {}

  void start() {
    if (working) return;
    startThread("mw-store", [self = shared_from_this()] { self->work(); });
    working = true;
  }

  void work() {
    auto lock = loop.lock();
    while (!jobs.empty() || publishing) {
      const Job job = std::exchange(jobs.empty() ? publishing : jobs.front(), nullptr);
      if (!jobs.empty()) jobs.pop_front();
      lock.unlock();
      std::function<void()> then;
      runLogged([&] { then = run(job); });
      lock.lock();
      if (then && !closed) runLogged(then);
    }
    working = false;
    idle.notify_all();
    if (!closed) return;
    --plane.storeCleanups;
    plane.storeCleanupEnded.notify_all();
  }

  std::function<void()> run(const Job& job) const {
    const std::shared_ptr<store::Store> held = store;  // The last job lets go of it.
    const std::lock_guard turn(held->mutex);
    const Subscription resting([&held] { held->onIdle(); });
    try {
      return job();
    } catch (const std::exception& error) {
      logLine(LogLevel::kDebug, concat("world ", quote(world), ": ", error.what()));
      return nullptr;
    }
  }

  // Returns whether the record had been missing.
  bool publish(const store::WorldRecord& wanted) const {
    const std::string bytes = wanted.encode();
    bool restored = false;
    for (int attempt = 0; attempt < kMostAttempts && store->isReachable(); ++attempt) {
      const std::string current = store->read(store::recordKey(world));
      const auto record = store::WorldRecord::decode(current);
      // Whoever is founding a world of this name took this one for dead, and will apply to it.
      const bool vacant =
          current.empty() || (record && record->state == store::WorldRecord::State::kForming &&
                              !isOf(record, wanted.generation()));
      // The store arbiter must never be rebuilt from a member's memory, which may be out of date.
      const bool restorable = vacant && wanted.view->config.arbiter == Arbiter::kMajority;
      const bool behind = record && isOf(record, wanted.generation()) &&
                          (!record->view || record->view->epoch <= wanted.view->epoch);
      if (record && record->view && !isOf(record, wanted.generation())) {
        warnOfRival("another has taken its name in the store, and newcomers will join that one");
      } else if (const std::string newer = store::describeNewerRecord(current); !newer.empty()) {
        warnOfRival(newer);
      }
      if (current == bytes || !(restorable || behind)) break;
      store->replace(store::recordKey(world), current, bytes);
      restored = restorable;
    }
    return restored;
  }

  // Neither can tell which holds what matters, so neither ends the other.
  void warnOfRival(const std::string& clause) const {
    if (std::exchange(warned, true)) return;
    logLine(LogLevel::kWarning, concat("world ", quote(world), " runs on, but ", clause));
  }

  ViewPtr arbitrate(const ViewPtr& proposal) const {
    if (!store->isReachable()) throw RegroupError("it cannot be reached");
    for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
      const std::string current = store->read(store::recordKey(world));
      const auto record = store::WorldRecord::decode(current);
      if (current.empty()) throw RegroupError("it has lost the world's record");
      if (!record) {  // It may still be this world's, so that is no reason to destroy the world.
        const std::string newer = store::describeNewerRecord(current);
        throw RegroupError(newer.empty() ? "the world's record is unreadable" : newer);
      }
      if (!isOf(record, proposal->config.generation)) {
        throw EvictedError("another world has taken the name");
      }
      const uint64_t epoch = record->view ? record->view->epoch : 0;
      if (epoch >= proposal->epoch) return record->view;
      if (epoch + 1 < proposal->epoch) throw RegroupError("it has gone back to an earlier epoch");
      store->replace(store::recordKey(world), current,
                     store::WorldRecord{store::WorldRecord::State::kFormed, {}, proposal}.encode());
    }
    throw RegroupError("it does not take the world's record");
  }

  // Everyone gives up the seat before looking, so the last to do so finds all the others gone.
  void tidy(uint64_t generation) const {
    if (!store->isReachable()) return;
    const std::string current = store->read(store::recordKey(world));
    const auto record = store::WorldRecord::decode(current);
    if (!record || !record->view || !isOf(record, generation)) return;
    askingPeers = true;
    const LivenessProbe::Result finding = probe.run(*record->view);
    askingPeers = false;
    if (finding == LivenessProbe::Result::kAllGone) store::eraseRecord(*store, world, current);
  }

  ControlPlane& plane;
  EventLoop& loop;
  const std::string world;
  const LivenessProbe probe;
  const std::shared_ptr<const std::atomic<bool>> hosted;
  mutable std::atomic<bool> askingPeers = false;

  // The working thread's.
  std::shared_ptr<store::Store> store;
  mutable bool warned = false;

  // Guarded by the loop's lock.
  std::deque<Job> jobs;
  Job publishing;  // Only the latest matters.
  bool working = false;
  bool closed = false;
  std::condition_variable idle;
};

RecordPublisher::RecordPublisher(const LocalMember& localMember,
                                 std::shared_ptr<store::Store> store)
    : revivableAt_(store->restartAddress()),
      givenPort_(store->givenPort()),
      desk_(std::make_shared<Desk>(localMember, std::move(store))) {}

void RecordPublisher::publish(ViewPtr view, uint32_t waiting, std::function<void()> onRestored) {
  desk_->publishing = [desk = desk_.get(), onRestored = std::move(onRestored),
                       record = store::WorldRecord{
                           store::WorldRecord::State::kFormed, {}, std::move(view), waiting}] {
    return desk->publish(record) ? onRestored : nullptr;
  };
  desk_->start();
}

void RecordPublisher::propose(ViewPtr proposal, std::function<void(ViewPtr, const Refusal&)> done) {
  desk_->jobs.emplace_back([desk = desk_.get(), proposal = std::move(proposal),
                            done = std::move(done)]() -> std::function<void()> {
    try {
      return [done, view = desk->arbitrate(proposal)] { done(view, {}); };
    } catch (const EvictedError& error) {
      return [done, refusal = Refusal{error.what(), true}] { done(nullptr, refusal); };
    } catch (const std::exception& error) {
      return [done, refusal = Refusal{error.what()}] { done(nullptr, refusal); };
    }
  });
  desk_->start();
}

void RecordPublisher::close(uint64_t generation) {
  desk_->closed = true;
  const Subscription counting([this] { desk_->plane.storeCleanups += desk_->working ? 1 : 0; });
  desk_->jobs.clear();
  // Or the record might name only members who are gone, while those they admitted live on.
  if (desk_->publishing) desk_->jobs.push_back(std::exchange(desk_->publishing, nullptr));
  desk_->jobs.emplace_back([desk = desk_.get(), generation] {
    const Subscription lettingGo([desk] { desk->store.reset(); });
    desk->tidy(generation);
    return nullptr;
  });
  desk_->start();
}

bool RecordPublisher::isServedHere() const {
  return *desk_->hosted || (givenPort_ != 0 && listensOn(givenPort_));
}

void RecordPublisher::await(EventLoop::Lock& lock) {
  // Peers are never worth waiting for.
  store::awaitStoreWorker(
      lock, desk_->idle, [this] { return !desk_->working; },
      [this] { return *desk_->hosted && !desk_->askingPeers; });
}

}  // namespace multiworld::control
