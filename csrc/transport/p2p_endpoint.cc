#include "transport/p2p_endpoint.h"

namespace multiworld::transport {

void P2pEndpoint::post(const MessagePtr& message) {
  if (!message->outgoing) {
    const auto [source, parcel] = matcher_.post(message);
    if (parcel) return route(source).inbox.claim(*parcel, message);
    if (message->peer != kAnySource) route(message->peer).inbox.invite(*message);
    return;
  }
  Route& to = route(message->peer);
  // A member that only sends has had no reason to read the credit it was given back.
  constexpr int kReadsForCredit = 16;
  for (int reads = 0; reads < kReadsForCredit && to.link != nullptr; ++reads) {
    if (!to.outbox.lacksCreditFor(message->buffer.size()) || !to.inbox.read(*to.link)) break;
  }
  to.outbox.send(message);
}

bool P2pEndpoint::cancel(Message& receive) {
  if (!matcher_.withdraw(receive)) return false;
  receive.finish(std::make_exception_ptr(Cancelled()));
  return true;
}

bool P2pEndpoint::advance() {
  bool moved = false;
  for (auto& [peer, route] : routes_) {
    if (route.link == nullptr) continue;
    moved |= route.outbox.write(*route.link);
    moved |= route.inbox.read(*route.link);
  }
  return moved;
}

void P2pEndpoint::expect() {
  for (auto& [peer, route] : routes_) {
    if (route.link != nullptr) route.link->expect(true, route.outbox.hasFrames());
  }
}

std::vector<int> P2pEndpoint::stranded() const {
  std::vector<int> peers;
  for (const auto& [peer, route] : routes_) {
    if (route.link == nullptr) continue;
    const bool cannotSend = route.link->writeEnded() && route.outbox.isSending();
    const bool cannotHear =
        route.link->readEnded() &&
        (route.outbox.isOffering() || route.inbox.isReceiving() || matcher_.awaits(peer));
    if (cannotSend || cannotHear) peers.push_back(peer);
  }
  return peers;
}

}  // namespace multiworld::transport
