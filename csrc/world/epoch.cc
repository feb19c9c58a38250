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
                     tellNccl();
                     if (const auto error = status().breakage(); error && onRevoked) {
                       spreadFailure();
                       std::exchange(onRevoked, nullptr)(error);
                     }
                   }});
}

Epoch::~Epoch() {
  if (runtime_.isInherited()) {
    // Leaked: destroying them needs locks that the fork may have caught held.
    new (std::nothrow) auto(host_);
    new (std::nothrow) auto(nccl_);
  } else {
    host_->leave();
    tellNccl();
    const auto lock = runtime_.plane.loop.lock();
    for (const auto& [other, ranks] : linked_) other->linked_.erase(this);
  }
}

control::EpochStatus::Error Epoch::settled(control::EpochStatus::Error error) const {
  if (!error || runtime_.isInherited()) return error;
  settle();
  markReported();
  return error;
}

void Epoch::revoke(Failure failure) const {
  if (runtime_.isInherited()) return;
  session_->revoke(std::move(failure));
  settle();
}

void Epoch::abort(const std::string& reason) const {
  markReported();
  revoke({Cause::kAborted,
          {rank()},
          concat("rank ", rank(), " aborted it", reason.empty() ? "" : ": ", printable(reason))});
}

// A failure spreads under the loop's lock, so taking the lock waits for that to end.
void Epoch::settle() const {
  std::vector<std::shared_ptr<host::Engine>> engines;
  auto lock = runtime_.plane.loop.lock();
  std::vector<const Epoch*> family{this};
  for (size_t i = 0; i < family.size(); ++i) {
    engines.push_back(family[i]->host_);
    for (const auto& [other, ranks] : family[i]->linked_) {
      if (std::ranges::count(family, other) == 0) family.push_back(other);
    }
  }
  lock.unlock();
  for (const auto& engine : engines) engine->settle();
}

void Epoch::linkFailure(Epoch& subworld, const std::vector<int>& ranks) {
  const auto lock = runtime_.plane.loop.lock();
  std::map<int, int>& inwards = linked_[&subworld];
  std::map<int, int>& outwards = subworld.linked_[this];
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    inwards[ranks[rank]] = rank;
    outwards[rank] = ranks[rank];
  }
  spreadFailure();
  subworld.spreadFailure();
}

// Needs the loop's lock. A culprit that the other world lacks is named only in words.
void Epoch::spreadFailure() const {
  const auto error = status().breakage();
  if (!error) return;
  for (const auto& [other, ranks] : linked_) {
    Failure failure{error->failure.cause,
                    {},
                    concat("in world ", quote(error->world), ", ", error->failure.detail)};
    for (const int rank : error->failure.ranks) {
      if (ranks.contains(rank)) failure.ranks.push_back(ranks.at(rank));
    }
    std::ranges::sort(failure.ranks);
    other->session_->revokeLocked(std::move(failure));
  }
}

std::shared_ptr<nccl::Engine> Epoch::nccl(int device, const nccl::Settings& settings) {
  if (auto engine = ncclIfStarted()) return engine;
  const std::lock_guard starting(starting_);
  if (auto engine = ncclIfStarted()) return engine;
  try {
    auto engine = nccl::Engine::create({session_, host_, device, settings});
    const std::lock_guard lock(ncclMutex_);
    nccl_ = std::move(engine);
  } catch (const std::runtime_error& error) {
    revoke({Cause::kNccl,
            {rank()},
            concat("NCCL did not start on rank ", rank(), ": ", error.what())});
    throw;
  }
  tellNccl();  // The epoch may have ended meanwhile.
  return ncclIfStarted();
}

std::shared_ptr<nccl::Engine> Epoch::ncclIfStarted() const {
  const std::lock_guard lock(ncclMutex_);
  return nccl_;
}

void Epoch::tellNccl() const {
  if (const auto engine = ncclIfStarted()) engine->onStatusChange();
}

void Epoch::leave(Time since) const {
  if (const auto engine = ncclIfStarted()) engine->flush(since);
  host_->flush(since);
  host_->leave();
  tellNccl();
}

}  // namespace multiworld
