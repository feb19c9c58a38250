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

  // A numeric address only, so this never blocks.
  static std::optional<Address> parse(const std::string& ip, uint16_t port);

  // Asks the resolver, which may block. IPv4 comes first. Empty if the name is unknown.
  static std::vector<Address> resolve(const std::string& host, uint16_t port);

  // A name that only processes in the same network namespace reach, and that leaves no file.
  static Address abstract(const std::string& name);

  // The address that `socket` is bound to.
  static Address of(int socket);

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t length() const { return length_; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(&storage_), length_}; }
  int family() const { return storage_.ss_family; }

  std::string ip() const;
  uint16_t port() const;

 private:
  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

// "10.0.0.1:29500" or "[::1]:29500".
std::string joinHostPort(const std::string& host, uint16_t port);

// The IP address of a network interface, whose name may be in any case. Throws
// std::invalid_argument, listing the valid names.
std::string ipOfInterface(const std::string& name);

// The local IP address of the route to `host`, if there is one. No packet is sent to `host`.
std::optional<std::string> ipTowards(const std::string& host);

// The IP address that this machine's name stands for, or loopback if that is none of its own.
std::string ipOfThisHost();

}  // namespace multiworld
