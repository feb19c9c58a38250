#pragma once

// Chooses the address on which a member listens, before it joins. docs/configuration.md has the
// rules. A join may still correct a guess: see rendezvous/address_change.h.

#include <string>
#include <utility>
#include <vector>

#include "base/thread.h"
#include "net/listen_options.h"

namespace multiworld::net {

// The user's variables. Those that are not set are empty or 0.
struct NetworkSettings {
  std::string interface{};  // MULTIWORLD_SOCKET_IFNAME
  // The names and values of other libraries' variables for the same purpose, by priority.
  std::vector<std::pair<std::string, std::string>> borrowedInterfaces{};
  PortRange ports{};
  std::string advertisedHost{};
  uint16_t advertisedPort = 0;
};

struct StoreLocation {
  std::vector<std::string> hosts{};  // Empty for a store that has no address, such as a file.
  uint16_t port = 0;
  bool isInProcess = false;
};

// Bounds the DNS lookups of a join, and its wait for a name, a route or an interface to appear.
struct LookupLimit {
  Time deadline;
  Interrupt interrupt{};
  std::string world{};  // For the log.
};

struct LocalAddress {
  std::string ip;
  std::string source;        // For people, such as "GLOO_SOCKET_IFNAME=eth0".
  bool isInterface = false;  // One of the interface variables chose it, for good.
  ListenOptions listen{};
  // Another library's variable chose it, although the route to the store is loopback.
  bool overridesLoopback = false;
};

// Throws std::invalid_argument if `settings.interface` names no interface, and JoinError at the
// deadline.
LocalAddress chooseLocalAddress(const NetworkSettings& settings, const StoreLocation& store,
                                const LookupLimit& limit);

// The address of this host's name, which is the one that Gloo uses. Empty if the name is unknown or
// means only loopback. Throws JoinError if DNS does not answer by the deadline.
std::string hostNameIp(const LookupLimit& limit);

// An address that other hosts are likely to reach: that of the host's name, or else of the first
// interface that is no container bridge. Empty if there is none.
std::string outwardIp(const LookupLimit& limit);

}  // namespace multiworld::net
