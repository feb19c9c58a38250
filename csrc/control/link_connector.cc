#include "control/link_connector.h"

#include "base/timing.h"

namespace multiworld::control {

LinkConnector::LinkConnector(LocalMember& localMember, const View& view, int rank,
                             Handlers handlers, transport::Transports transports)
    : localMember_(localMember),
      view_(view),
      rank_(rank),
      handlers_(std::move(handlers)),
      transports_(transports) {
  incoming_ = localMember_.acceptLinks(
      view_.epoch, [this](net::IncomingConnection incoming) { onIncoming(std::move(incoming)); });
}

void LinkConnector::open(int peer, Lane lane) {
  const Id id(peer, lane);
  Slot& slot = slots_[id];
  if (slot.state != State::kIdle) return;
  // If the peer had sent anything before it left, the link would be open already.
  if (slot.departed) return finish({peer, lane});

  slot.state = State::kDialing;
  slot.deadline =
      localMember_.plane().loop.after(localMember_.heartbeatTimeout(), [this, id] { onSlow(id); });
  dialNext(id, "No transport reaches it");
}

void LinkConnector::departed(int peer) {
  for (const Lane lane : {Lane::kCollectives, Lane::kMessages}) {
    Slot& slot = slots_[{peer, lane}];
    slot.departed = true;
    if (slot.state == State::kAwaitingPeer) finish({peer, lane});
  }
}

void LinkConnector::dialNext(Id id, const std::string& lastError) {
  const auto [peer, lane] = id;
  Slot& slot = slots_.at(id);
  std::optional<transport::Offer> offer;
  while (!offer && slot.nextTransport < transports_.size()) {
    offer = transports_[slot.nextTransport++]->offer(view_, rank_, peer);
  }
  if (!offer) return giveUp(id, lastError);

  net::Hello hello = localMember_.hello(net::Purpose::kLink, view_.members[peer].id, view_.epoch);
  hello.lane = static_cast<uint8_t>(lane);
  hello.transportCode = offer->code;
  slot.makeLink = std::move(offer->makeLink);
  try {
    slot.dialer = std::make_unique<net::Dialer>(
        localMember_.plane().loop, offer->address, std::move(hello), localMember_.key(),
        [this, id](net::Dialer::Result result) { onDialed(id, std::move(result)); },
        std::move(offer->descriptor));
  } catch (const std::runtime_error& error) {
    handlers_.onError(error.what());
  }
}

void LinkConnector::onDialed(Id id, net::Dialer::Result result) {
  Slot& slot = slots_.at(id);
  slot.dialer.reset();
  transport::LinkFactory makeLink = std::exchange(slot.makeLink, nullptr);
  if (result.status == net::HandshakeStatus::kAccepted) {
    finish({id.first, id.second, result.connection.release(), std::move(makeLink)}, State::kDialed);
  } else if (result.status == net::HandshakeStatus::kSimultaneousDial && !slot.departed) {
    slot.state = State::kAwaitingPeer;
  } else {
    dialNext(id, result.why.empty() ? "Refused" : result.why);
  }
}

void LinkConnector::onIncoming(net::IncomingConnection incoming) {
  const net::Hello& hello = incoming.hello();
  const int peer = view_.rankOf(hello.from);
  const auto lane = static_cast<Lane>(hello.lane);
  if (peer < 0 || peer == rank_ || lane >= Lane::kCount) {
    return std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
  const State state = slots_[{peer, lane}].state;
  if (rank_ < peer && (state == State::kDialing || state == State::kDialed)) {
    return std::move(incoming).refuse(net::HandshakeStatus::kSimultaneousDial);
  }
  if (state == State::kDialed || state == State::kDone) {
    return std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
  const Fd descriptor = incoming.takeReceivedFd();
  for (const transport::Transport* transport : transports_) {
    if (auto makeLink = transport->accept(peer, hello.transportCode, descriptor)) {
      return finish({peer, lane, std::move(incoming).accept().release(), std::move(makeLink)});
    }
  }
  std::move(incoming).refuse(net::HandshakeStatus::kOfferRejected);
}

// The link is still not open after one heartbeat timeout. Heartbeats would have found a frozen
// peer, so either this process cannot accept connections, or the network drops only new ones.
void LinkConnector::onSlow(Id id) {
  ControlPlane& plane = localMember_.plane();
  const std::string acceptError = plane.listener.acceptError();
  if (!acceptError.empty()) return handlers_.onError(acceptError);
  slots_.at(id).deadline = plane.loop.after(kLinkTimeout, [this, id] { giveUp(id, "No answer"); });
}

void LinkConnector::giveUp(Id id, const std::string& why) {
  finish({id.first, id.second});
  handlers_.onUnreachable(id.first, why);
}

void LinkConnector::finish(LinkEnd end, State state) {
  slots_.at({end.peer, end.lane}) = {state};
  handlers_.onLink(std::move(end));
}

}  // namespace multiworld::control
