#include "world/epoch.h"

#include <algorithm>
#include <new>

#include "base/text.h"

namespace multiworld {

Epoch::Epoch(Runtime& runtime, std::shared_ptr<control::LocalMember> localMember, View view,
             OnRevoked onRevoked)
    : runtime_(runtime),
      session_(std::make_shared<control::Session>(std::move(localMember), std::move(view))),
      host_(host::Engine::create(session_, runtime.progress)) {
  session_->start({[this](control::LinkEnd end) { host_->onLink(std::move(end)); },
                   [this, onRevoked = std::move(onRevoked)]() mutable {
                     host_->onStatusChange();
                     notifyDeviceEngine();
                     if (const auto error = status().revokeError(); error && onRevoked) {
                       propagateFailure();
                       std::exchange(onRevoked, nullptr)(error);
                     }
                   },
                   [this] { return subsessions(); }});
}

Epoch::~Epoch() {
  if (runtime_.isInherited()) {
    // A forked child leaks the engines. Their destructors take locks that another thread may have
    // held at the fork.
    new (std::nothrow) auto(host_);
    new (std::nothrow) auto(device_);
  } else {
    host_->leave();
    notifyDeviceEngine();
    const auto lock = runtime_.plane.loop.lock();
    for (const auto& [other, ranks] : coupled_) other->coupled_.erase(this);
  }
}

Epoch::Error Epoch::forProgram(Error error) const {
  if (!error || runtime_.isInherited()) return error;
  failPending();
  markReported();
  return error;
}

void Epoch::revoke(Failure failure) const {
  if (runtime_.isInherited()) return;
  session_->revoke(std::move(failure));
  failPending();
}

void Epoch::abort(const std::string& reason) const {
  markReported();
  revoke({Cause::kAborted,
          {rank()},
          concat("rank ", rank(), " aborted it", reason.empty() ? "" : ": ", printable(reason))});
}

// A failure propagates under the control loop's lock, so taking the lock waits until it has.
void Epoch::failPending() const {
  std::vector<std::shared_ptr<host::Engine>> engines;
  auto lock = runtime_.plane.loop.lock();
  std::vector<const Epoch*> epochs{this};
  for (size_t i = 0; i < epochs.size(); ++i) {
    engines.push_back(epochs[i]->host_);
    for (const auto& [other, ranks] : epochs[i]->coupled_) {
      if (std::ranges::count(epochs, other) == 0) epochs.push_back(other);
    }
  }
  lock.unlock();
  for (const auto& engine : engines) engine->failPendingIfEnded();
}

void Epoch::coupleWith(Epoch& subworld, const std::vector<int>& ranks) {
  const auto lock = runtime_.plane.loop.lock();
  std::map<int, int>& inwards = coupled_[&subworld];
  std::map<int, int>& outwards = subworld.coupled_[this];
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    inwards[ranks[rank]] = rank;
    outwards[rank] = ranks[rank];
  }
  propagateFailure();
  subworld.propagateFailure();
}

// Needs the control loop's lock. A sub-world is coupled with its parent too, which is left out.
control::Session::Subsessions Epoch::subsessions() const {
  control::Session::Subsessions found;
  for (const auto& [other, ranks] : coupled_) {
    if (std::cmp_not_equal(ranks.size(), other->size())) continue;
    std::vector<int> ranksHere(ranks.size());
    for (const auto& [here, there] : ranks) ranksHere.at(there) = here;
    found.emplace_back(other->session_.get(), std::move(ranksHere));
  }
  return found;
}

// Needs the control loop's lock. A culprit that is no member of the other world appears only in the
// error's text, whose ranks are those of this world.
void Epoch::propagateFailure() const {
  const auto error = status().revokeError();
  if (!error) return;
  for (const auto& [other, ranks] : coupled_) {
    Failure failure{
        error->failure.cause,
        {},
        concat("in world ", quote(error->world), ", ", view().withLabels(error->failure.detail))};
    for (const int rank : error->failure.ranks) {
      if (ranks.contains(rank)) failure.ranks.push_back(ranks.at(rank));
    }
    std::ranges::sort(failure.ranks);
    other->session_->revokeLocked(std::move(failure));
  }
}

std::shared_ptr<DeviceEngine> Epoch::startDeviceEngine(int device, const nccl::Settings& settings) {
  if (auto engine = deviceEngine()) return engine;
  const std::lock_guard starting(startMutex_);
  if (auto engine = deviceEngine()) return engine;
  try {
    auto engine = createDeviceEngine({session_, host_, device, settings});
    const std::lock_guard lock(deviceMutex_);
    device_ = std::move(engine);
  } catch (const std::runtime_error& error) {
    revoke({Cause::kNccl,
            {rank()},
            concat("NCCL did not start on rank ", rank(), ": ", error.what())});
    throw;
  }
  notifyDeviceEngine();  // The epoch may have ended meanwhile.
  return deviceEngine();
}

std::shared_ptr<DeviceEngine> Epoch::deviceEngine() const {
  const std::lock_guard lock(deviceMutex_);
  return device_;
}

void Epoch::notifyDeviceEngine() const {
  if (const auto engine = deviceEngine()) engine->onStatusChange();
}

void Epoch::leave(Time since) const {
  if (const auto engine = deviceEngine()) engine->flush(since);
  host_->flush(since);
  host_->leave();
  notifyDeviceEngine();
}

}  // namespace multiworld
