#include "io/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/error.h"

namespace multiworld {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void setOption(const Fd& socket, int level, int option, int value = 1) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

Fd newSocket(const Address& address) {
  Fd fd = Fd::open("open a socket",
                   [&] { return socket(address.family(), SOCK_STREAM | kSocketFlags, 0); });
  if (address.family() != AF_UNIX) {
    setOption(fd, IPPROTO_TCP, TCP_NODELAY);  // Accepted sockets inherit it.
    // Outgoing sockets need this too, or their ports could not host a store while in TIME_WAIT.
    setOption(fd, SOL_SOCKET, SO_REUSEADDR);
  }
  return fd;
}

IoResult toResult(ssize_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  return errno == EAGAIN || errno == EINTR ? IoResult(0) : std::nullopt;
}

// The ancillary data for one descriptor.
struct alignas(cmsghdr) Rights {
  void attachTo(msghdr& message) {
    message.msg_control = space.data();
    message.msg_controllen = CMSG_LEN(sizeof(int));  // No padding that a second fd could use.
  }

  std::array<std::byte, CMSG_SPACE(sizeof(int))> space{};
};

ssize_t receiveWithRights(const Fd& socket, Bytes into, Fd& passed) {
  iovec part{into.data(), into.size()};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  Rights rights;
  rights.attachTo(message);

  ssize_t result = 0;
  Fd arrived = Fd::tryOpen([&] {
    result = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
    const cmsghdr* header = result > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    int fd = -1;
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof fd)) {
      std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    }
    return fd;
  });
  if (arrived) passed = std::move(arrived);
  return result;
}

}  // namespace

Fd listenOn(const Address& address) {
  Fd fd = newSocket(address);
  if (address.family() == AF_INET6) {
    setOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, address.isWildcard() ? 0 : 1);  // :: includes IPv4.
  }
  if (bind(fd.get(), address.raw(), address.length()) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    throwErrno(address.family() == AF_UNIX
                   ? "listen on a Unix socket"
                   : "listen on " + joinHostPort(address.ip(), address.port()));
  }
  return fd;
}

bool listensOn(uint16_t port) {
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", ignored), end; entry != end;
       entry.increment(ignored)) {
    const int fd = std::stoi(entry->path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* raw = reinterpret_cast<sockaddr*>(&storage);
    length = sizeof storage;
    if (getsockname(fd, raw, &length) != 0) continue;
    const bool isIp = raw->sa_family == AF_INET || raw->sa_family == AF_INET6;
    if (isIp && Address(raw, length).port() == port) return true;
  }
  return false;
}

Fd acceptFrom(const Fd& listener) {
  return Fd::tryOpen([&] { return accept4(listener.get(), nullptr, nullptr, kSocketFlags); });
}

Fd connectTo(const Address& address) {
  Fd fd = newSocket(address);
  // After EINTR, as after EINPROGRESS, the connect continues in the background.
  if (connect(fd.get(), address.raw(), address.length()) != 0 && errno != EINPROGRESS &&
      errno != EINTR) {
    fd.reset();
  }
  return fd;
}

bool isConnected(const Fd& socket) {
  sockaddr_storage peer{};
  socklen_t length = sizeof peer;
  return getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
         std::memcmp(&peer, Address::of(socket.get()).raw(), length) != 0;
}

bool peerIsSameUser(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

IoResult sendSome(const Fd& socket, std::span<const ConstBytes> parts, int pass) {
  std::array<iovec, 4> vectors{};
  MULTIWORLD_ASSERT(parts.size() <= vectors.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    vectors[i] = {const_cast<std::byte*>(parts[i].data()), parts[i].size()};
  }
  msghdr message{};
  message.msg_iov = vectors.data();
  message.msg_iovlen = parts.size();

  Rights rights;
  if (pass >= 0) {
    rights.attachTo(message);
    auto* header = reinterpret_cast<cmsghdr*>(rights.space.data());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof pass);
    std::memcpy(CMSG_DATA(header), &pass, sizeof pass);
  }
  return toResult(sendmsg(socket.get(), &message, MSG_NOSIGNAL));
}

IoResult receiveSome(const Fd& socket, Bytes into, Fd* passed) {
  const ssize_t result = passed != nullptr ? receiveWithRights(socket, into, *passed)
                                           : recv(socket.get(), into.data(), into.size(), 0);
  if (result == 0 && !into.empty()) {
    errno = 0;
    return std::nullopt;
  }
  return toResult(result);
}

bool allDelivered(const Fd& socket) {
  int unacknowledged = 0;
  return ioctl(socket.get(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
}

void enableKeepalive(const Fd& socket, Duration timeout) {
  using std::chrono::milliseconds;
  // Probes are sent once a second. The lower bound keeps one lost probe from ending the connection.
  const auto limit = std::clamp<Duration>(timeout, std::chrono::seconds(4), std::chrono::hours(24));
  setOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit / milliseconds(1)));
  setOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  setOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  setOption(socket, SOL_SOCKET, SO_KEEPALIVE);
}

}  // namespace multiworld
