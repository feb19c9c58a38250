#include "io/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <strings.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "io/fd.h"

namespace multiworld {
namespace {

const sockaddr_in& asV4(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in*>(address);
}

const sockaddr_in6& asV6(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in6*>(address);
}

// Converts ::ffff:a.b.c.d to a.b.c.d, because an IPv6-only socket cannot bind a mapped address.
Address unmapped(const sockaddr* address, socklen_t length) {
  if (address->sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&asV6(address).sin6_addr)) {
    return {address, length};
  }
  sockaddr_in plain{};
  plain.sin_family = AF_INET;
  plain.sin_port = asV6(address).sin6_port;
  plain.sin_addr.s_addr = asV6(address).sin6_addr.s6_addr32[3];
  return {reinterpret_cast<const sockaddr*>(&plain), sizeof plain};
}

std::vector<Address> lookUp(const std::string& host, uint16_t port, int flags) {
  if (host.find('\0') != std::string::npos) return {};
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* first = nullptr;
  while (const int error =
             getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first)) {
    if (error != EAI_SYSTEM || errno != EINTR) return {};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);

  std::vector<Address> found;
  for (const bool isV4 : {true, false}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      const Address address = unmapped(entry->ai_addr, entry->ai_addrlen);
      if ((address.family() == AF_INET) == isV4) found.push_back(address);
    }
  }
  return found;
}

// Maps each interface that is up to one of its addresses, preferring IPv4.
std::map<std::string, std::string> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throwErrno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  std::map<std::string, std::string> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      const sockaddr* address = entry->ifa_addr;
      if (address == nullptr || std::cmp_not_equal(address->sa_family, family)) continue;
      if ((entry->ifa_flags & IFF_UP) == 0) continue;
      // A link-local address needs a scope, which means nothing on another host.
      if (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&asV6(address).sin6_addr)) continue;
      const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      found.emplace(entry->ifa_name, Address(address, length).ip());
    }
  }
  return found;
}

}  // namespace

Address::Address(const sockaddr* address, socklen_t length) : length_(length) {
  MULTIWORLD_ASSERT(length <= sizeof storage_);
  std::memcpy(&storage_, address, length);
}

std::optional<Address> Address::parse(const std::string& ip, uint16_t port) {
  const std::vector<Address> found = lookUp(ip, port, AI_NUMERICHOST);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::vector<Address> Address::resolve(const std::string& host, uint16_t port) {
  return lookUp(host, port, 0);
}

Address Address::abstract(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return {reinterpret_cast<const sockaddr*>(&address),
          static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)};
}

Address Address::of(int socket) {
  Address address;
  address.length_ = sizeof address.storage_;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage_), &address.length_) != 0) {
    throwErrno("read a socket's address");
  }
  return address;
}

std::string Address::ip() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(raw(), length_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

uint16_t Address::port() const {
  return ntohs(family() == AF_INET ? asV4(raw()).sin_port : asV6(raw()).sin6_port);
}

std::string joinHostPort(const std::string& host, uint16_t port) {
  const bool v6 = host.find(':') != std::string::npos;
  return concat(v6 ? "[" : "", printable(host), v6 ? "]:" : ":", port);
}

std::string ipOfInterface(const std::string& name) {
  const auto known = interfaces();
  if (const auto found = known.find(name); found != known.end()) return found->second;
  std::string valid;
  for (const auto& [other, ip] : known) {
    if (strcasecmp(other.c_str(), name.c_str()) == 0) return ip;
    valid += concat(valid.empty() ? "" : ", ", other, " (", ip, ")");
  }
  throw std::invalid_argument(
      concat("no network interface ", quote(name), " is up; the valid ones are ", valid));
}

std::optional<std::string> ipTowards(const std::string& host) {
  constexpr uint16_t kAnyPort = 9;
  for (const Address& remote : Address::resolve(host, kAnyPort)) {
    // Connecting a datagram socket only chooses the route.
    const Fd probe =
        Fd::tryOpen([&] { return socket(remote.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    if (!probe && errno != EAFNOSUPPORT) throwErrno("open a socket");
    if (probe && connect(probe.get(), remote.raw(), remote.length()) == 0) {
      return Address::of(probe.get()).ip();
    }
  }
  return std::nullopt;
}

std::string ipOfThisHost() {
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  return ipTowards(name.data()).value_or("127.0.0.1");
}

}  // namespace multiworld
