#include "control/record_publisher.h"

#include <system_error>

#include "base/crypto.h"
#include "base/log.h"
#include "store/world_record.h"

namespace multiworld::control {
namespace {

using store::RecordState;
using store::Store;
using store::StoreWorker;
using store::WorldRecord;

// A compare-and-set fails only when another has just succeeded, so few attempts are needed.
constexpr int kMaxAttempts = 16;

// What the store holds under a world's key.
struct Entry {
  Entry(Store& store, const std::string& key)
      : bytes(store.read(key)), record(WorldRecord::decode(bytes)) {}

  // Whether the world of `view` may write its record instead, once it knows `view` to be the
  // latest. The root of another forming world took this one for dead, and will ask to join it.
  bool isVacantFor(const View& view) const {
    if (!record) return bytes.empty();
    if (record->generation() != view.config.generation) return !record->view;
    return (record->view ? record->view->epoch : 0) < view.epoch;
  }

  std::string bytes;
  std::optional<WorldRecord> record;
};

struct PublishResult {
  RecordState state = RecordState::kUnreachable;
  std::string conflict{};  // An error clause if the store holds another world's record.
  // Another world has formed under the name of one that needs its record.
  bool isSuperseded = false;
  bool wasQueried = false;
};

PublishResult takenBy(const Entry& other, Arbiter arbiter) {
  if (!other.record) return {RecordState::kTaken, store::describeNewerRecord(other.bytes)};
  return {RecordState::kTaken,
          "another has taken its name in the store, and newcomers will join that one",
          arbiter == Arbiter::kStore};
}

PublishResult publishRecord(Store& store, const std::string& key, const WorldRecord& wanted,
                            bool isCheck) {
  const std::string bytes = wanted.encode();
  if (!store.location().empty()) store.keepConnection();
  if (isCheck && store.peek(key) == bytes) return {RecordState::kPresent};
  const View& view = *wanted.view;
  bool wasMissing = false;
  bool wasQueried = false;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    // A store that can restart fails quietly, and its exception tells a local failure from a loss.
    if (store.restartAddress().empty() && !store.isReachable()) return {};
    const Entry entry(store, key);
    const auto& [current, record] = entry;
    const bool ours = record && record->generation() == wanted.generation();
    wasQueried = wasQueried || (record && ours && record->view && store::isQueried(current));
    if (current == bytes || (record && ours && record->view && record->view->epoch > view.epoch)) {
      return {.state = wasMissing ? RecordState::kRestored : RecordState::kPresent,
              .wasQueried = wasQueried};
    }
    if (entry.isVacantFor(view)) {
      // This member's view may be out of date, so only a RecordRestorer writes it to the arbiter.
      if (view.config.arbiter == Arbiter::kStore) break;
      wasMissing = wasMissing || !ours;
    } else if (!ours) {
      return takenBy(entry, view.config.arbiter);
    }
    store.replace(key, current, bytes);
  }
  return {RecordState::kMissing};
}

// Returns null if there is no view, and then `failure` says why. It is kept up to date, so that it
// is also right if the store throws.
ViewPtr proposeView(Store& store, const std::string& key, const ViewPtr& proposal,
                    StoreFailure& failure) {
  const auto refuse = [&failure](Refusal refusal) {
    failure.refusal = std::move(refusal);
    return nullptr;
  };
  if (!store.isReachable()) return refuse({"it cannot be reached"});
  const View proposer{proposal->epoch - 1, {}, proposal->config};
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const Entry entry(store, key);
    const auto& [current, record] = entry;
    failure.recordIsMissing = entry.isVacantFor(proposer);
    if (record && record->state != WorldRecord::State::kClosing &&
        record->generation() != proposal->config.generation) {
      return refuse({"another world has taken the name", true});
    }
    if (failure.recordIsMissing) return refuse({"it has lost the world's record"});
    if (!record) {  // The record may still be this world's, so this is not an eviction.
      const std::string newer = store::describeNewerRecord(current);
      return refuse({newer.empty() ? "the world's record is unreadable" : newer});
    }
    if (record->view && record->view->epoch >= proposal->epoch) return record->view;
    failure.mayBeStored = true;
    store.replace(key, current, WorldRecord{WorldRecord::State::kFormed, {}, proposal}.encode());
  }
  return refuse({"it does not take the world's record"});
}

// Carries out step 1 or step 3 of record_restorer.h. The claim is a closing record, which every
// release knows. It is written only once, so it cannot come back after it has been replaced or
// lost.
RestoreReply restoreRecord(Store& store, const std::string& key, const RestoreRequest& request) {
  if (!store.isReachable()) return {.error = "the store cannot be reached"};
  if (request.claim) {
    store.replace(key, store::closingRecord(*request.claim),
                  WorldRecord{WorldRecord::State::kFormed, {}, request.view}.encode());
  }
  Entry entry(store, key);
  for (int attempt = 0; entry.isVacantFor(*request.view); ++attempt) {
    if (request.claim || attempt == kMaxAttempts) return {.error = "its key has changed meanwhile"};
    const uint64_t claim = randomId();
    store.replace(key, entry.bytes, store::closingRecord(claim));
    entry = Entry(store, key);
    if (entry.bytes == store::closingRecord(claim)) return {claim};
  }
  if (entry.record && entry.record->generation() == request.view->config.generation) return {};
  return {.error = "another world has taken the name"};
}

}  // namespace

RecordPublisher::RecordPublisher(const LocalMember& localMember, std::shared_ptr<Store> store)
    : plane_(localMember.plane()),
      world_(localMember.world()),
      ownAddress_(joinHostPort(localMember.info().ip, localMember.info().port)),
      probe_(localMember),
      worker_(std::make_shared<StoreWorker>(plane_.loop, world_, std::move(store))) {}

void RecordPublisher::publish(ViewPtr view, uint32_t waiting, std::vector<Joiner> spares,
                              std::function<void(RecordState)> onDone) {
  const bool isCheck = onDone != nullptr;
  // The task may outlive this object, so only its completion dereferences `this`.
  const auto done = [this, onDone = std::move(onDone)](const PublishResult& result) {
    // Two live worlds may share this name. Only warn, because either may hold the newer state.
    if (!result.conflict.empty() && !std::exchange(warnedOfConflict_, true)) {
      logLine(LogLevel::kWarning,
              concat("world ", quote(world_), " keeps running, but ", result.conflict));
    }
    if (result.wasQueried) {
      logOnce("query " + world_,
              concat("world ", quote(world_), " cannot take a newcomer from another host, because ",
                     "this member listens on loopback, at ", ownAddress_,
                     ". To admit one, start the members with MULTIWORLD_SOCKET_IFNAME set to an ",
                     "interface that other hosts reach"));
    }
    isSuperseded_ = isSuperseded_ || result.isSuperseded;
    if (onDone) onDone(isSuperseded_ ? RecordState::kTaken : result.state);
  };
  const WorldRecord record{
      WorldRecord::State::kFormed, {}, std::move(view), waiting, std::move(spares)};
  worker_->schedule([key = store::recordKey(world_), record, isCheck, done](Store& store) {
    try {
      return std::bind_front(done, publishRecord(store, key, record, isCheck));
    } catch (const std::system_error&) {
      throw;  // This process has run out of something, which says nothing about the store.
    } catch (const std::runtime_error& error) {
      logLine(LogLevel::kDebug, concat("cannot publish ", quote(key), ": ", error.what()));
      return std::bind_front(done, PublishResult{});
    }
  });
}

void RecordPublisher::propose(ViewPtr proposal,
                              std::function<void(ViewPtr, const StoreFailure&)> done) {
  const auto finish = [this, done = std::move(done)](const ViewPtr& view, StoreFailure failure) {
    if (isSuperseded_ && std::exchange(failure.recordIsMissing, false)) {
      failure.refusal = {"another world has taken the name", true};
    }
    done(view, failure);
  };
  worker_->post(
      [key = store::recordKey(world_), proposal = std::move(proposal), finish](Store& store) {
        ViewPtr view;
        StoreFailure failure;
        try {
          view = proposeView(store, key, proposal, failure);
        } catch (const std::exception& error) {
          failure.refusal = {error.what()};
        }
        return std::bind_front(finish, view, failure);
      });
}

void RecordPublisher::restore(RestoreRequest request,
                              std::function<void(const RestoreReply&)> done) {
  worker_->post([key = store::recordKey(world_), request = std::move(request),
                 done = std::move(done)](Store& store) {
    try {
      return std::bind_front(done, restoreRecord(store, key, request));
    } catch (const std::exception& error) {
      return std::bind_front(done, RestoreReply{.error = error.what()});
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
    bool isLast = false;
    worker->waitForPeers([&] { isLast = probe.areAllGone(*record->view); });
    if (isLast) store::eraseRecord(store, world, current);
    return nullptr;
  });
  worker_->onExit([&plane = plane_] {
    --plane.storeCleanups;
    plane.storeCleanupEnded.notify_all();
  });
  ++plane_.storeCleanups;
}

}  // namespace multiworld::control
