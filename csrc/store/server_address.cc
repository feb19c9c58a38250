#include "store/server_address.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace multiworld::store {

std::optional<ServerAddress> chooseServerAddress(const std::string& host, uint16_t port,
                                                 const std::string& interfaceIp) {
  const std::vector<Address> all = Address::resolve(host, port);
  if (all.empty()) return std::nullopt;
  std::vector<Address> own = all;
  std::erase_if(own, [](const Address& address) { return !isOwnIp(address.ip()); });

  // In each of these cases, the user has said that the job stays on this host, or named an address.
  const bool isLocalJob = isLoopback(interfaceIp) || isLoopbackName(host);
  if (isLocalJob || (!own.empty() && Address::parse(host, port))) {
    return own.empty() ? std::nullopt : std::optional(ServerAddress{own.front()});
  }

  const Address wildcard =
      Address::parse(isOwnIp("::") ? "::" : "0.0.0.0", port).value_or(Address());
  if (own.empty()) {
    return ServerAddress{wildcard, "that address is not this host's, but may lead here", true};
  }
  std::map<std::string, Address> routable;
  for (const Address& address : own) {
    if (!isLoopback(address.ip())) routable.emplace(address.ip(), address);
  }
  if (routable.empty()) {
    return ServerAddress{wildcard, concat("its name means ", own.front().ip(),
                                          " here, and something else to other hosts")};
  }
  if (routable.size() > 1) return ServerAddress{wildcard, "its name has several of them"};
  const auto& [ip, address] = *routable.begin();
  if (interfaceIp.empty() || interfaceIp == ip) return ServerAddress{address};
  return ServerAddress{
      wildcard, concat("its name means ", ip, " here, but other hosts may know it as ", interfaceIp,
                       ", which is the chosen interface")};
}

}  // namespace multiworld::store
