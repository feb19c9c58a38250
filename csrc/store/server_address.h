#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "io/address.h"

namespace multiworld::store {

struct ServerAddress {
  Address address;
  // A clause, if the address is a wildcard that the user did not ask for.
  std::string whyWildcard{};
  // The store's address is not one of this host's. It leads here through NAT or a load balancer, or
  // else to another host, whose store has yet to start.
  bool mayBeElsewhere = false;
};

// Where rank 0 must listen for its peers to reach it at `host`. A server has one socket, so it
// takes a wildcard to cover several addresses. `interfaceIp` is the address of the interface that
// the user has named, if any. Empty if no server should start. Resolves `host`, which may block.
std::optional<ServerAddress> chooseServerAddress(const std::string& host, uint16_t port,
                                                 const std::string& interfaceIp);

}  // namespace multiworld::store
