#include "control/local_member.h"

#include <unistd.h>

#include "base/text.h"
#include "io/address.h"
#include "transport/transport.h"

namespace multiworld::control {

LocalMember::LocalMember(ControlPlane& plane, const MemberOptions& options)
    : plane_(plane),
      world_(options.world),
      key_(net::keyFor(options.secret)),
      heartbeatTimeout_(options.heartbeatTimeout),
      mayChangeAddress_(options.listen.isGuess),
      fallbackIp_(options.listen.fallbackIp),
      info_{options.id, plane.process, plane.host, options.ip, 0, false, options.metadata} {
  constexpr size_t kMaxHostNameSize = 64;  // Linux's limit, which escapes could exceed.
  info_.hostName = printable(hostName(), kMaxHostNameSize);
  info_.pid = getpid();
  info_.label = options.label.empty() ? concat(info_.hostName, ":", info_.pid) : options.label;

  const auto address = Address::parse(options.ip, 0);
  if (!address && !isAlone()) {
    throw std::invalid_argument(quote(options.ip) + " is not an IP address");
  }

  const auto lock = plane_.loop.lock();
  Registrations made;  // If anything below throws, this is destroyed under the lock.
  Address bound;
  if (address) {
    const net::ListenOptions& listen = options.listen;
    bound =
        made.sockets.emplace_back(plane_.listener.listenSocket(*address, listen.ports))->address();
    info_.port = bound.port();
    if (!listen.advertisedIp.empty()) info_.ip = listen.advertisedIp;
    if (listen.advertisedPort != 0) info_.port += listen.advertisedPort - listen.ports.first;
    info_.sharesMemory = options.sharesMemory;
    for (const transport::Transport* transport : transport::registry()) {
      made.sockets.push_back(transport->listen(plane_.listener, info_));
    }
  }
  made.statusServer = std::make_unique<StatusServer>(plane_, key_);
  made.withListener = plane_.listener.add(
      info_.id,
      {world_, key_, [this](net::IncomingConnection incoming) { route(std::move(incoming)); },
       bound, Address::parse(info_.ip, info_.port)});
  made.withHeartbeatSender = plane_.heartbeatSender.add(info_.id, key_);
  registrations_ = std::move(made);
}

LocalMember::~LocalMember() {
  const auto lock = plane_.loop.lock();
  registrations_ = {};
}

Subscription LocalMember::observe(Observer& observer) {
  observer_ = &observer;
  return Subscription([this] { observer_ = nullptr; });
}

Subscription LocalMember::acceptJoiners(Handler handler) {
  onJoiner_ = std::move(handler);
  return Subscription([this] { onJoiner_ = nullptr; });
}

Subscription LocalMember::acceptLinks(uint64_t epoch, Handler handler) {
  onLink_[epoch] = std::move(handler);
  Subscription subscription([this, epoch] { onLink_.erase(epoch); });
  nextEpoch_ = epoch + 1;
  for (auto& incoming : std::exchange(registrations_.earlyLinks, {})) route(std::move(incoming));
  return subscription;
}

void LocalMember::route(net::IncomingConnection incoming) {
  const uint64_t epoch = incoming.hello().epoch;
  if (incoming.hello().purpose == net::Purpose::kWatch) {
    plane_.heartbeatSender.adopt(std::move(incoming).accept(), key_);
  } else if (incoming.hello().purpose == net::Purpose::kStatus) {
    statusServer().answer(std::move(incoming));
  } else if (incoming.hello().purpose == net::Purpose::kJoin) {
    onJoiner_ ? onJoiner_(std::move(incoming))
              : std::move(incoming).refuse(net::HandshakeStatus::kFormed);
  } else if (const auto handler = onLink_.find(epoch); handler != onLink_.end()) {
    handler->second(std::move(incoming));
  } else if (epoch >= nextEpoch_) {
    registrations_.earlyLinks.push_back(std::move(incoming));
  } else {
    std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
}

}  // namespace multiworld::control
