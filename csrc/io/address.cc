#include "io/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <cstddef>
#include <cstring>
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

// Empty if this host lacks the address's family.
Fd datagramSocketFor(const Address& address) {
  Fd probe = Fd::tryOpen([&] { return socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  if (!probe && errno != EAFNOSUPPORT) throwErrno("open a socket");
  return probe;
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

bool Address::isWildcard() const {
  if (family() == AF_INET6) return IN6_IS_ADDR_UNSPECIFIED(&asV6(raw()).sin6_addr);
  return family() == AF_INET && asV4(raw()).sin_addr.s_addr == htonl(INADDR_ANY);
}

std::string joinHostPort(const std::string& host, uint16_t port) {
  const bool v6 = host.find(':') != std::string::npos;
  return concat(v6 ? "[" : "", printable(host), v6 ? "]:" : ":", port);
}

bool isLoopback(const std::string& ip) {
  const auto address = Address::parse(ip, 0);
  if (!address) return false;
  if (address->family() == AF_INET6) return IN6_IS_ADDR_LOOPBACK(&asV6(address->raw()).sin6_addr);
  return ntohl(asV4(address->raw()).sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool isLoopbackName(std::string host) {
  for (char& letter : host) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (host.ends_with('.')) host.pop_back();
  const std::string first = host.substr(0, host.find('.'));
  return first == "localhost" || first == "localhost4" || first == "localhost6" ||
         first == "ip6-localhost" || first == "ip6-loopback" || host.ends_with(".localhost");
}

bool isOwnIp(const std::string& ip) {
  const auto address = Address::parse(ip, 0);
  if (!address) return false;
  const Fd probe = datagramSocketFor(*address);
  return probe && bind(probe.get(), address->raw(), address->length()) == 0;
}

std::optional<std::string> ipTowards(const Address& remote) {
  // Connecting a datagram socket only chooses the route.
  const Fd probe = datagramSocketFor(remote);
  if (!probe || connect(probe.get(), remote.raw(), remote.length()) != 0) return std::nullopt;
  return Address::of(probe.get()).ip();
}

std::vector<std::string> ipsTowards(const std::string& host) {
  constexpr uint16_t kAnyPort = 9;
  std::vector<std::string> ips;
  for (const Address& remote : Address::resolve(host, kAnyPort)) {
    if (auto ip = ipTowards(remote)) ips.push_back(std::move(*ip));
  }
  return ips;
}

std::string hostName() {
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace multiworld
