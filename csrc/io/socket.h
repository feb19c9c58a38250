#pragma once

// Stream sockets. All are non-blocking, and none raises SIGPIPE. TCP sockets send keepalive probes,
// so that a firewall does not forget them while they are idle.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/bytes.h"
#include "base/clock.h"
#include "io/address.h"
#include "io/fd.h"

namespace multiworld {

// Throws std::system_error.
Fd listenOn(const Address& address);

// Returns an empty Fd, with errno set, if no connection is pending or accept(2) fails.
Fd acceptFrom(const Fd& listener);

// Starts connecting. Returns an empty Fd, with errno set, on an immediate failure; a later failure
// shows at the first read or write. Throws std::system_error if the socket cannot be created.
Fd connectTo(const Address& address);

// Whether a connection started by connectTo is established. Connecting to an unused local port can
// result in a TCP self-connection, which does not count.
bool isConnected(const Fd& socket);

// Whether the other end of a Unix socket belongs to this process's user.
bool peerIsSameUser(const Fd& socket);

// The number of bytes transferred, which is 0 if the call would block. Empty, with errno set, if
// the connection has ended; errno is 0 for an orderly close.
using IoResult = std::optional<size_t>;

// On a Unix socket, the descriptor `pass` is sent with the first byte and received in `passed`.
IoResult sendSome(const Fd& socket, std::span<const ConstBytes> parts, int pass = -1);
IoResult receiveSome(const Fd& socket, Bytes into, Fd* passed = nullptr);

// Whether the peer has acknowledged everything written to a TCP socket.
bool allDelivered(const Fd& socket);

// Whether a socket holds bytes that have not been read.
bool hasUnreadInput(const Fd& socket);

// Has the kernel probe a TCP connection whenever it has been idle for `period`, in whole seconds.
void setKeepalivePeriod(const Fd& socket, Duration period);

// Has the kernel end a TCP connection once the peer has not answered for about `timeout`. A peer
// that reads nothing for that long is treated the same way.
void closeIfUnanswered(const Fd& socket, Duration timeout);

// Sets the longest delay between TCP's retransmissions and window probes, within 1 to 120 s.
// Returns the previous value, or nothing before Linux 6.15, where the delay is fixed.
std::optional<Duration> exchangeMaxRetryDelay(const Fd& socket, Duration delay);

// What the kernel knows of a TCP connection. The totals wrap around.
struct TcpStatus {
  uint32_t segmentsReceived = 0;       // A total, which includes the peer's probes.
  uint32_t segmentsRetransmitted = 0;  // A total.
  int timeouts = 0;                    // Retransmission timeouts since data was last acknowledged.
  int unansweredProbes = 0;            // Keepalive and window probes since the last acknowledgment.
  bool awaitsWindow = false;           // Data waits for room in the peer's receive window.
  bool isAborted = false;              // The connection was reset, or the kernel gave up on it.
};

// Empty if `socket` is no TCP socket, or the kernel does not count segments.
std::optional<TcpStatus> tcpStatusOf(const Fd& socket);

// These four take a descriptor that another library may own, and that need not be a socket.
std::optional<uint16_t> localPortOf(int fd);
bool isListening(int fd);
bool hasSentData(int fd);
// While this is on, a listening socket ignores new connections, whose clients then try again.
void dropConnectionRequests(int fd, bool isOn);

// Whether any socket of this process, including those of other libraries, listens on `port`.
bool listensOn(uint16_t port);

// Turns on keepalive for this process's connections to any address of `server`, if they lack it.
void keepConnectionsAlive(std::span<const Address> server);

}  // namespace multiworld
