#include "control/local_member.h"

#include <atomic>
#include <system_error>

#include "base/log.h"

namespace multiworld::control {

Seat::Seat(Plane& plane, const SeatOptions& options)
    : plane_(plane),
      world_(options.world),
      key_(net::keyFor(options.secret)),
      heartbeatTimeout_(options.heartbeatTimeout),
      card_{options.id, plane.process, plane.host, options.ip, 0, false, options.note} {
  const auto address = Address::parse(options.ip, 0);
  if (!address && !isAlone())
    throw std::invalid_argument(quote(options.ip) + " is not an IP address");

  const auto lock = plane_.loop.lock();
  Presence presence;
  if (address) card_.port = presence.doors.emplace_back(plane_.porter.door(*address))->port();
  if (address && options.sharesMemory) {
    try {
      presence.doors.push_back(plane_.porter.door(localAddressOf(plane_.process)));
      card_.sharesMemory = true;
    } catch (const std::system_error& error) {
      warnOfNoSharedMemory(error.what());
    }
  }
  presence.withPorter = plane_.porter.enrol(
      card_.id, {world_, key_, [this](net::Arrival arrival) { route(std::move(arrival)); }});
  presence.withBeacon = plane_.beacon.enrol(card_.id, key_);
  presence_ = std::move(presence);
}

Seat::~Seat() {
  const auto lock = plane_.loop.lock();
  presence_ = {};
}

Subscription Seat::observe(Observer& observer) {
  observer_ = &observer;
  return Subscription([this] { observer_ = nullptr; });
}

Subscription Seat::takeJoiners(Handler handler) {
  onJoiner_ = std::move(handler);
  return Subscription([this] { onJoiner_ = nullptr; });
}

Subscription Seat::takeLinks(uint64_t epoch, Handler handler) {
  onLink_[epoch] = std::move(handler);
  Subscription taking([this, epoch] { onLink_.erase(epoch); });
  nextEpoch_ = epoch + 1;
  for (auto& [wanted, arrival] : std::exchange(presence_.earlyLinks, {})) route(std::move(arrival));
  return taking;
}

void Seat::route(net::Arrival arrival) {
  const uint64_t epoch = arrival.hello().epoch;
  if (arrival.hello().purpose == net::Purpose::kWatch) {
    plane_.beacon.adopt(std::move(arrival).accept(), key_);
  } else if (arrival.hello().purpose == net::Purpose::kJoin) {
    onJoiner_ ? onJoiner_(std::move(arrival)) : std::move(arrival).refuse(net::Verdict::kFormed);
  } else if (const auto handler = onLink_.find(epoch); handler != onLink_.end()) {
    handler->second(std::move(arrival));
  } else if (epoch >= nextEpoch_) {
    presence_.earlyLinks.emplace(epoch, std::move(arrival));
  } else {
    std::move(arrival).refuse(net::Verdict::kUnknown);
  }
}

void warnOfNoSharedMemory(const std::string& why) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  logLine(LogLevel::kWarning, "using TCP, which is slower, instead of shared memory: " + why);
}

}  // namespace multiworld::control
