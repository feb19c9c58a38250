#include "control/record_publisher.h"

#include "base/log.h"
#include "store/world_record.h"

namespace multiworld::control {
namespace {

using store::Store;
using store::StoreWorker;
using store::WorldRecord;

// A compare-and-set fails only when another has just succeeded, so few attempts are needed.
constexpr int kMaxAttempts = 16;

struct PublishResult {
  bool restored = false;  // The record had been lost.
  std::string conflict;   // An error clause if the store holds another world's record.
};

PublishResult publishRecord(Store& store, const std::string& key, const WorldRecord& wanted) {
  const std::string bytes = wanted.encode();
  PublishResult result;
  for (int attempt = 0; attempt < kMaxAttempts && store.isReachable(); ++attempt) {
    const std::string current = store.read(key);
    const auto record = WorldRecord::decode(current);
    const bool ours = record && record->generation() == wanted.generation();
    // The root of another forming world took this one for dead. It will ask to join instead.
    const bool vacant =
        current.empty() || (record && !ours && record->state == WorldRecord::State::kForming);
    // The store arbiter must never be rebuilt from a member's memory, which may be out of date.
    const bool restorable = vacant && wanted.view->config.arbiter == Arbiter::kMajority;
    const bool behind =
        record && ours && (!record->view || record->view->epoch <= wanted.view->epoch);
    result.conflict =
        record && record->view && !ours
            ? "another has taken its name in the store, and newcomers will join that one"
            : store::describeNewerRecord(current);
    if (current == bytes || !(restorable || behind)) break;
    store.replace(key, current, bytes);
    result.restored = restorable;
  }
  return result;
}

// Throws EvictedError if the world has lost its name, and RegroupError if a retry may succeed.
ViewPtr proposeView(Store& store, const std::string& key, const ViewPtr& proposal) {
  if (!store.isReachable()) throw RegroupError("it cannot be reached");
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const std::string current = store.read(key);
    const auto record = WorldRecord::decode(current);
    if (current.empty()) throw RegroupError("it has lost the world's record");
    if (!record) {  // The record may still be this world's, so this is not an eviction.
      const std::string newer = store::describeNewerRecord(current);
      throw RegroupError(newer.empty() ? "the world's record is unreadable" : newer);
    }
    if (record->generation() != proposal->config.generation) {
      throw EvictedError("another world has taken the name");
    }
    const uint64_t epoch = record->view ? record->view->epoch : 0;
    if (epoch >= proposal->epoch) return record->view;
    if (epoch + 1 < proposal->epoch) throw RegroupError("it has gone back to an earlier epoch");
    store.replace(key, current, WorldRecord{WorldRecord::State::kFormed, {}, proposal}.encode());
  }
  throw RegroupError("it does not take the world's record");
}

}  // namespace

RecordPublisher::RecordPublisher(const LocalMember& localMember, std::shared_ptr<Store> store)
    : plane_(localMember.plane()),
      world_(localMember.world()),
      probe_(localMember),
      worker_(std::make_shared<StoreWorker>(plane_.loop, world_, std::move(store))) {}

void RecordPublisher::publish(ViewPtr view, uint32_t waiting, std::function<void()> onRestored) {
  // The task may outlive this object, so only its completion dereferences `this`.
  const auto done = [this, onRestored = std::move(onRestored)](const PublishResult& result) {
    // Two live worlds may share this name. Only warn, because either may hold the newer state.
    if (!result.conflict.empty() && !std::exchange(warnedOfConflict_, true)) {
      logLine(LogLevel::kWarning,
              concat("world ", quote(world_), " keeps running, but ", result.conflict));
    }
    if (result.restored && onRestored) onRestored();
  };
  const WorldRecord record{WorldRecord::State::kFormed, {}, std::move(view), waiting};
  worker_->schedule([key = store::recordKey(world_), record, done](Store& store) {
    return std::bind_front(done, publishRecord(store, key, record));
  });
}

void RecordPublisher::propose(ViewPtr proposal, std::function<void(ViewPtr, const Refusal&)> done) {
  worker_->post([key = store::recordKey(world_), proposal = std::move(proposal),
                 done = std::move(done)](Store& store) -> StoreWorker::Completion {
    try {
      return std::bind_front(done, proposeView(store, key, proposal), Refusal{});
    } catch (const EvictedError& error) {
      return std::bind_front(done, nullptr, Refusal{error.what(), true});
    } catch (const std::exception& error) {
      return std::bind_front(done, nullptr, Refusal{error.what()});
    }
  });
}

void RecordPublisher::close(uint64_t generation) {
  // A pending publish must still run. Otherwise the record could name only members that have left,
  // while the newcomers that they admitted are alive.
  if (StoreWorker::Task pending = worker_->close()) worker_->post(std::move(pending));

  // Each member leaves before it probes the others, so the last one finds them all gone.
  worker_->post([worker = worker_.get(), world = world_, probe = probe_, generation](Store& store) {
    if (!store.isReachable()) return nullptr;
    const std::string current = store.read(store::recordKey(world));
    const auto record = WorldRecord::decode(current);
    if (!record || !record->view || record->generation() != generation) return nullptr;
    LivenessProbe::Result others{};
    worker->waitForPeers([&] { others = probe.run(*record->view); });
    if (others == LivenessProbe::Result::kAllGone) store::eraseRecord(store, world, current);
    return nullptr;
  });
  worker_->onExit([&plane = plane_] {
    --plane.storeCleanups;
    plane.storeCleanupEnded.notify_all();
  });
  ++plane_.storeCleanups;
}

}  // namespace multiworld::control
