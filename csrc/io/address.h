#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace multiworld {

// An IPv4, IPv6 or abstract Unix socket address.
class Address {
 public:
  Address() = default;
  Address(const sockaddr* address, socklen_t length);

  // Accepts only a numeric address, and so never blocks.
  static std::optional<Address> parse(const std::string& ip, uint16_t port);

  // Resolves `host`, which may block. IPv4 addresses come first. Empty if the name is unknown.
  static std::vector<Address> resolve(const std::string& host, uint16_t port);

  // An abstract Unix address. It leaves no file, and is visible only in this network namespace.
  static Address abstract(const std::string& name);

  // The address that `socket` is bound to.
  static Address of(int socket);

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t length() const { return length_; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(&storage_), length_}; }
  int family() const { return storage_.ss_family; }

  std::string ip() const;
  uint16_t port() const;

  // Whether this is 0.0.0.0 or ::, on which a socket listens on all of a host's addresses.
  bool isWildcard() const;

 private:
  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

// Returns "10.0.0.1:29500" or "[::1]:29500".
std::string joinHostPort(const std::string& host, uint16_t port);

// These two take a numeric address, and are false for any other text.
bool isLoopback(const std::string& ip);
bool isOwnIp(const std::string& ip);  // Whether a socket of this host can listen on it.

// Whether `host` is a name that means loopback on every host, unlike a host's own name.
bool isLoopbackName(std::string host);

// The local IP address of the route to `remote`, if there is one. No packet is sent.
std::optional<std::string> ipTowards(const Address& remote);

// The same for each address of `host` that has a route. Resolving the name may block.
std::vector<std::string> ipsTowards(const std::string& host);

std::string hostName();

}  // namespace multiworld
