#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace multiworld {

struct Interface {
  std::string name;
  std::string ip{};  // IPv4 if it has both families. Empty if it is down or has no address.
};

// This host's network interfaces, in the kernel's order.
std::vector<Interface> listInterfaces();

// Selects interfaces by a pattern in the syntax of NCCL_SOCKET_IFNAME: prefixes separated by
// commas, after "=" whole names, and after "^" or "^=" those to leave out. Case does not matter.
//
// An entry that is the whole name of an interface is no prefix, even while that has no address.
//
// The result holds equally good choices. Interfaces with an address come before those without, then
// earlier entries of the list before later ones, and loopback comes last.
std::vector<Interface> selectInterfaces(const std::vector<Interface>& all,
                                        std::string_view pattern);

// The message for a pattern that selects no interface with an address. It lists those that have
// one.
std::string describeNoInterface(const std::vector<Interface>& all, std::string_view pattern);

}  // namespace multiworld
