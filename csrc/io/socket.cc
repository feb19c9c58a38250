#include "io/socket.h"

#include <linux/filter.h>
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
#include <vector>

#include "base/error.h"
#include "base/timing.h"

namespace multiworld {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// The C library's headers may be older than these parts of the kernel's interface.
constexpr int kMaxRtoOption = 44;                // TCP_RTO_MAX_MS
constexpr size_t kSegmentsReceivedOffset = 140;  // tcp_info::tcpi_segs_in
constexpr size_t kDataSegmentsSentOffset = 156;  // tcp_info::tcpi_data_segs_out

void setOption(const Fd& socket, int level, int option, int value = 1) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

void keepAlive(int socket, Duration period) {
  constexpr int kMostProbes = 127;
  const int seconds = std::max(1, static_cast<int>(period / 1s));
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &kMostProbes, sizeof kMostProbes);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
  setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

Fd newSocket(const Address& address) {
  Fd fd = Fd::open("open a socket",
                   [&] { return socket(address.family(), SOCK_STREAM | kSocketFlags, 0); });
  if (address.family() != AF_UNIX) {
    // Accepted sockets inherit these two.
    setOption(fd, IPPROTO_TCP, TCP_NODELAY);
    setKeepalivePeriod(fd, kKeepalivePeriod);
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

// All of this process's descriptors, including those of other libraries.
std::vector<int> openDescriptors() {
  std::vector<int> all;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", ignored), end; entry != end;
       entry.increment(ignored)) {
    all.push_back(std::stoi(entry->path().filename()));
  }
  return all;
}

bool isSet(int socket, int option) {
  int value = 0;
  socklen_t length = sizeof value;
  return getsockopt(socket, SOL_SOCKET, option, &value, &length) == 0 && value != 0;
}

// `getName` is getsockname or getpeername. Empty if `fd` has no such IP address.
std::optional<Address> ipAddressOf(int fd, int (*getName)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  if (getName(fd, raw, &length) != 0) return std::nullopt;
  if (raw->sa_family != AF_INET && raw->sa_family != AF_INET6) return std::nullopt;
  return Address(raw, length);
}

// The IP that a connection to `address` reaches, in one form. Parsing turns ::ffff:a.b.c.d into
// a.b.c.d, and the kernel takes a wildcard for loopback.
std::string destinationIp(const Address& address) {
  const std::string ip = Address::parse(address.ip(), 0).value_or(address).ip();
  if (ip == "0.0.0.0") return "127.0.0.1";
  return ip == "::" ? "::1" : ip;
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

std::optional<uint16_t> localPortOf(int fd) {
  const std::optional<Address> local = ipAddressOf(fd, getsockname);
  return local ? std::optional(local->port()) : std::nullopt;
}

bool isListening(int fd) {
  return isSet(fd, SO_ACCEPTCONN);
}

bool hasSentData(int fd) {
  std::array<uint32_t, (kDataSegmentsSentOffset / sizeof(uint32_t)) + 1> info{};
  socklen_t length = sizeof info;
  return getsockopt(fd, IPPROTO_TCP, TCP_INFO, info.data(), &length) != 0 || info.back() > 0;
}

// The filter drops only a SYN, so it does no harm to a connection that inherits it.
void dropConnectionRequests(int fd, bool isOn) {
  constexpr uint32_t kFlagsOffset = 13;
  std::array<sock_filter, 4> code = {{
      {BPF_LD | BPF_B | BPF_ABS, 0, 0, kFlagsOffset},
      {BPF_JMP | BPF_JSET | BPF_K, 0, 1, TH_SYN},
      {BPF_RET | BPF_K, 0, 0, 0},
      {BPF_RET | BPF_K, 0, 0, UINT32_MAX},
  }};
  const sock_fprog program{code.size(), code.data()};
  setsockopt(fd, SOL_SOCKET, isOn ? SO_ATTACH_FILTER : SO_DETACH_FILTER, &program, sizeof program);
}

bool listensOn(uint16_t port) {
  return std::ranges::any_of(openDescriptors(),
                             [port](int fd) { return isListening(fd) && localPortOf(fd) == port; });
}

void keepConnectionsAlive(std::span<const Address> server) {
  for (const int fd : openDescriptors()) {
    const std::optional<Address> peer = ipAddressOf(fd, getpeername);
    if (!peer || isSet(fd, SO_KEEPALIVE)) continue;
    const auto isPeer = [&](const Address& address) {
      return address.port() == peer->port() && destinationIp(address) == destinationIp(*peer);
    };
    if (std::ranges::any_of(server, isPeer)) keepAlive(fd, kKeepalivePeriod);
  }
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

bool hasUnreadInput(const Fd& socket) {
  int unread = 0;
  return ioctl(socket.get(), SIOCINQ, &unread) == 0 && unread > 0;
}

void setKeepalivePeriod(const Fd& socket, Duration period) {
  keepAlive(socket.get(), period);
}

void closeIfUnanswered(const Fd& socket, Duration timeout) {
  const auto limit = std::clamp<Duration>(timeout, kMinDeadLinkTimeout, std::chrono::hours(24));
  setOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit / 1ms));
  setKeepalivePeriod(socket, 1s);
}

std::optional<Duration> exchangeMaxRetryDelay(const Fd& socket, Duration delay) {
  int before = 0;
  socklen_t length = sizeof before;
  if (getsockopt(socket.get(), IPPROTO_TCP, kMaxRtoOption, &before, &length) != 0) {
    return std::nullopt;
  }
  setOption(socket, IPPROTO_TCP, kMaxRtoOption,
            static_cast<int>(std::clamp<Duration>(delay, 1s, 120s) / 1ms));
  return std::chrono::milliseconds(before);
}

std::optional<TcpStatus> tcpStatusOf(const Fd& socket) {
  std::array<std::byte, std::max(sizeof(tcp_info), kSegmentsReceivedOffset + sizeof(uint32_t))>
      bytes{};
  socklen_t length = bytes.size();
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, bytes.data(), &length) != 0) {
    return std::nullopt;
  }
  tcp_info info{};
  std::memcpy(&info, bytes.data(), sizeof info);
  TcpStatus status{.segmentsRetransmitted = info.tcpi_total_retrans,
                   .timeouts = info.tcpi_retransmits,
                   .unansweredProbes = info.tcpi_probes,
                   .awaitsWindow = info.tcpi_backoff > 0 && info.tcpi_unacked == 0,
                   .isAborted = info.tcpi_state == TCP_CLOSE};
  std::memcpy(&status.segmentsReceived, &bytes[kSegmentsReceivedOffset], sizeof(uint32_t));
  // TCP's own handshake counts, so a live connection has a total of 0 only if nothing is counted.
  if (status.segmentsReceived == 0 && !status.isAborted) return std::nullopt;
  return status;
}

}  // namespace multiworld
