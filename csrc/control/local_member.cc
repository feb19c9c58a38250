#include "control/local_member.h"

#include <atomic>
#include <system_error>

#include "base/log.h"

namespace multiworld::control {

LocalMember::LocalMember(ControlPlane& plane, const MemberOptions& options)
    : plane_(plane),
      world_(options.world),
      key_(net::keyFor(options.secret)),
      heartbeatTimeout_(options.heartbeatTimeout),
      info_{options.id, plane.process, plane.host, options.ip, 0, false, options.metadata} {
  const auto address = Address::parse(options.ip, 0);
  if (!address && !isAlone())
    throw std::invalid_argument(quote(options.ip) + " is not an IP address");

  const auto lock = plane_.loop.lock();
  Registrations presence;
  if (address) info_.port = presence.doors.emplace_back(plane_.listener.door(*address))->port();
  if (address && options.sharesMemory) {
    try {
      presence.doors.push_back(plane_.listener.door(localAddressOf(plane_.process)));
      info_.sharesMemory = true;
    } catch (const std::system_error& error) {
      warnOfNoSharedMemory(error.what());
    }
  }
  presence.withListener = plane_.listener.add(
      info_.id,
      {world_, key_, [this](net::IncomingConnection incoming) { route(std::move(incoming)); }});
  presence.withHeartbeatSender = plane_.heartbeatSender.add(info_.id, key_);
  registrations_ = std::move(presence);
}

LocalMember::~LocalMember() {
  const auto lock = plane_.loop.lock();
  registrations_ = {};
}

Subscription LocalMember::observe(Observer& observer) {
  observer_ = &observer;
  return Subscription([this] { observer_ = nullptr; });
}

Subscription LocalMember::takeJoiners(Handler handler) {
  onJoiner_ = std::move(handler);
  return Subscription([this] { onJoiner_ = nullptr; });
}

Subscription LocalMember::takeLinks(uint64_t epoch, Handler handler) {
  onLink_[epoch] = std::move(handler);
  Subscription taking([this, epoch] { onLink_.erase(epoch); });
  nextEpoch_ = epoch + 1;
  for (auto& [wanted, incoming] : std::exchange(registrations_.earlyLinks, {}))
    route(std::move(incoming));
  return taking;
}

void LocalMember::route(net::IncomingConnection incoming) {
  const uint64_t epoch = incoming.hello().epoch;
  if (incoming.hello().purpose == net::Purpose::kWatch) {
    plane_.heartbeatSender.adopt(std::move(incoming).accept(), key_);
  } else if (incoming.hello().purpose == net::Purpose::kJoin) {
    onJoiner_ ? onJoiner_(std::move(incoming))
              : std::move(incoming).refuse(net::HandshakeStatus::kFormed);
  } else if (const auto handler = onLink_.find(epoch); handler != onLink_.end()) {
    handler->second(std::move(incoming));
  } else if (epoch >= nextEpoch_) {
    registrations_.earlyLinks.emplace(epoch, std::move(incoming));
  } else {
    std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
}

void warnOfNoSharedMemory(const std::string& why) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  logLine(LogLevel::kWarning, "using TCP, which is slower, instead of shared memory: " + why);
}

}  // namespace multiworld::control
