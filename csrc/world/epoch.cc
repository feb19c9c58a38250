#include "world/epoch.h"

#include <new>

#include "base/text.h"

namespace multiworld {

Epoch::Epoch(Runtime& runtime, std::shared_ptr<control::Seat> seat, View view, OnRevoked onRevoked)
    : runtime_(runtime),
      session_(std::make_shared<control::Session>(std::move(seat), std::move(view))),
      host_(host::Engine::create(session_, runtime.progress)) {
  session_->start({[this](control::LinkEnd end) { host_->onLink(std::move(end)); },
                   [this, onRevoked = std::move(onRevoked)]() mutable {
                     host_->onFate();
                     tellNccl();
                     if (const auto error = fate().breakage(); error && onRevoked) {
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
  }
}

control::Fate::Error Epoch::settled(control::Fate::Error error) const {
  if (!error || runtime_.isInherited()) return error;
  host_->settle();
  markReported();
  return error;
}

void Epoch::revoke(Failure failure) const {
  if (runtime_.isInherited()) return;
  session_->revoke(std::move(failure));
  host_->settle();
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
  if (const auto engine = ncclIfStarted()) engine->onFate();
}

void Epoch::leave(Time since) const {
  if (const auto engine = ncclIfStarted()) engine->flush(since);
  host_->flush(since);
  host_->leave();
  tellNccl();
}

}  // namespace multiworld
