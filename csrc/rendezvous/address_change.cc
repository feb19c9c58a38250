#include "rendezvous/address_change.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace multiworld::rendezvous {

std::optional<AddressChange> addressTowards(const control::LocalMember& localMember,
                                            std::span<const MemberInfo> peers) {
  constexpr size_t kMaxPeers = 8;  // The caller holds the loop's lock.
  if (!localMember.mayChangeAddress()) return std::nullopt;
  std::optional<AddressChange> change;
  for (const MemberInfo& peer : peers.first(std::min(peers.size(), kMaxPeers))) {
    const auto address = Address::parse(peer.ip, peer.port);
    const auto ip = address && !isLoopback(peer.ip) ? ipTowards(*address) : std::nullopt;
    if (ip == localMember.info().ip) return std::nullopt;
    if (!ip || change) continue;
    change.emplace(*ip, "that is its route to the member at " + joinHostPort(peer.ip, peer.port));
  }
  return change;
}

void JoinAddress::prepareForNewcomers() {
  if (!listen_.isStorePublic) return;
  moveTo(net::outwardIp(limit_), "newcomers may come from other hosts to its store's address");
}

void JoinAddress::apply(const AddressChange& change) {
  if (!change.ip.empty()) {
    --changesLeft_;
    return moveTo(change.ip, change.what());
  }
  changesLeft_ = 0;
  if (std::exchange(listen_.isGuess, false)) moveTo(net::hostNameIp(limit_), change.what());
}

void JoinAddress::moveTo(const std::string& ip, const std::string& why) {
  if (ip.empty() || ip == ip_) return;
  logOnce(
      concat("address ", ip_, " ", ip),
      concat("world ", quote(limit_.world), ": this member listens on ", ip, " instead of ", ip_,
             ", because ", why, ". Set MULTIWORLD_SOCKET_IFNAME to choose the interface yourself"));
  ip_ = ip;
}

}  // namespace multiworld::rendezvous
