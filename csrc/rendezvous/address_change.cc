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

void logAddressChange(const std::string& world, const std::string& from,
                      const AddressChange& change) {
  logOnce(concat("address ", from, " ", change.ip),
          concat("world ", quote(world), ": this member listens on ", change.ip, " instead of ",
                 from, ", because ", change.what(),
                 ". Set MULTIWORLD_SOCKET_IFNAME to choose the interface yourself"));
}

}  // namespace multiworld::rendezvous
