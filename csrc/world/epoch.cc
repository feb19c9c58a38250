#include "world/epoch.h"

namespace multiworld {

Epoch::Epoch(Runtime& runtime, std::shared_ptr<control::Seat> seat, View view, OnRevoked onRevoked)
    : runtime_(runtime),
      session_(std::make_shared<control::Session>(std::move(seat), std::move(view))),
      host_(host::Engine::create(session_, runtime.progress)) {
  session_->start({[this](control::LinkEnd end) { host_->onLink(std::move(end)); },
                   [this, onRevoked = std::move(onRevoked)]() mutable {
                     host_->onFate();
                     if (const auto error = fate().breakage(); error && onRevoked) {
                       std::exchange(onRevoked, nullptr)(error);
                     }
                   }});
}

Epoch::~Epoch() {
  if (runtime_.isInherited()) {
    new auto(host_);  // Leaked: destroying it needs locks that the fork may have caught held.
  } else {
    host_->leave();
  }
}

void Epoch::leave(Time since) const {
  host_->flush(since);
  host_->leave();
}

}  // namespace multiworld
