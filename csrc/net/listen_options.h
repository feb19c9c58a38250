#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace multiworld::net {

// The ports that a listening socket may take. If `first` is 0, the kernel picks one.
struct PortRange {
  uint16_t first = 0;
  uint16_t last = 0;
  uint16_t reserved = 0;  // The store's port, which rank 0 may have yet to bind.
};

// How a member listens on its IP address, and what it tells its peers.
struct ListenOptions {
  PortRange ports{};
  std::string advertisedIp{};   // Empty: the address that it listens on.
  uint16_t advertisedPort = 0;  // What leads to `ports.first`, and so on in order. 0: no mapping.
  bool isGuess = false;         // The user did not choose the address, so a join may change it.
  std::string fallbackIp{};     // The route to the store, if a variable made the guess.
  // The guess is loopback, although the store's address is meant for other hosts too.
  bool isStorePublic = false;
};

// The clause that follows the address of a member that cannot be reached.
inline constexpr std::string_view kUnreachableRemedy =
    "if it is running, let the firewall pass that port (MULTIWORLD_PORTS sets the range), or on "
    "its host set MULTIWORLD_SOCKET_IFNAME to another interface, or MULTIWORLD_ADVERTISE behind "
    "NAT";

}  // namespace multiworld::net
