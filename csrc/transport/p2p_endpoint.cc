#include "transport/p2p_endpoint.h"

namespace multiworld::transport {

void P2pEndpoint::post(const MessagePtr& message) {
  if (!message->outgoing) {
    const auto [source, unexpected] = matcher_.post(message);
    if (unexpected) return channel(source).recvQueue.claim(*unexpected, message);
    if (message->peer != kAnySource) channel(message->peer).recvQueue.sendEarlyCts(*message);
    return;
  }
  Channel& to = channel(message->peer);
  // A member that only sends may not have read its link lately, so returned credit may be waiting.
  constexpr int kReadsForCredit = 16;
  for (int reads = 0; reads < kReadsForCredit && to.link != nullptr; ++reads) {
    if (!to.sendQueue.lacksCreditFor(message->buffer.size()) || !to.recvQueue.read(*to.link)) break;
  }
  to.sendQueue.send(message);
}

bool P2pEndpoint::cancel(Message& receive) {
  if (!matcher_.cancel(receive)) return false;
  receive.finish(std::make_exception_ptr(Cancelled()));
  return true;
}

bool P2pEndpoint::advance() {
  bool moved = false;
  for (auto& [peer, channel] : channels_) {
    if (channel.link == nullptr) continue;
    moved |= channel.sendQueue.write(*channel.link);
    moved |= channel.recvQueue.read(*channel.link);
  }
  return moved;
}

void P2pEndpoint::requestWakeup() {
  for (auto& [peer, channel] : channels_) {
    if (channel.link != nullptr) channel.link->requestWakeup(true, channel.sendQueue.hasFrames());
  }
}

std::vector<int> P2pEndpoint::disconnectedPeers() const {
  std::vector<int> peers;
  for (const auto& [peer, channel] : channels_) {
    if (channel.link == nullptr) continue;
    const bool cannotSend = channel.link->writeEnded() && channel.sendQueue.isSending();
    const bool cannotReceive =
        channel.link->readEnded() && (channel.sendQueue.isAwaitingCts() ||
                                      channel.recvQueue.isReceiving() || matcher_.awaits(peer));
    if (cannotSend || cannotReceive) peers.push_back(peer);
  }
  return peers;
}

}  // namespace multiworld::transport
