#pragma once

// Stream sockets. All are non-blocking, and none raises SIGPIPE.

#include <cstddef>
#include <optional>

#include "base/bytes.h"
#include "base/clock.h"
#include "io/address.h"
#include "io/fd.h"

namespace multiworld {

// Throws std::system_error.
Fd listenOn(const Address& address);

// Empty, with errno set, if there is nothing to accept or accepting failed.
Fd acceptFrom(const Fd& listener);

// Starts to connect. Empty, with errno set, if the peer cannot be reached; a later failure shows
// on the first read or write. Throws std::system_error if no socket can be had.
Fd connectTo(const Address& address);

// Whether a connection that connectTo started is up. One to a free port of this host can meet
// itself, which does not count.
bool isConnected(const Fd& socket);

// Whether the other end of a Unix socket belongs to this process's user.
bool peerIsSameUser(const Fd& socket);

// How many bytes moved, which is 0 if the call would block; or nothing, with errno set, if the
// connection is over. errno is then 0 for an orderly close.
using Moved = std::optional<size_t>;

// On a Unix socket, `pass` travels with the first byte and arrives in `passed`.
Moved sendSome(const Fd& socket, std::span<const ConstBytes> parts, int pass = -1);
Moved receiveSome(const Fd& socket, Bytes into, Fd* passed = nullptr);

// Whether the peer has acknowledged everything written to a TCP socket.
bool allDelivered(const Fd& socket);

// Has the kernel probe a TCP peer, and end the connection once that has not answered for about
// `patience`. A peer that reads nothing for so long counts as silent too.
void giveUpIfSilent(const Fd& socket, Duration timeout);

// Whether any socket of this process, ours or not, listens on that TCP port.
bool listensOn(uint16_t port);

}  // namespace multiworld
