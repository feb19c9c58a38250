#pragma once

// A transport is one way to build a Link. Every link starts as a socket that has passed the
// handshake (net/handshake.h), and keeps that socket, whose EOF reports a dead peer.
//
//   1. The dialer takes the offer() of the first transport that has one, and dials its address.
//   2. The acceptor passes the offer's code to each transport's accept(), until one takes it.
//   3. Each end builds its Link with the factory that it got.
//
// If the dial fails or no transport takes the code, the dialer moves on to the next transport.

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "net/listener.h"
#include "transport/link.h"

namespace multiworld::transport {

// Builds one end of a link on its authenticated socket. The factory owns what the transport has set
// up for that link. It is called at most once, and not on the control thread.
using LinkFactory = std::function<std::unique_ptr<Link>(Fd socket)>;

struct Offer {
  std::optional<Address>
      address;  // Empty if the peer advertises no valid one. The dial then fails.

  // Travels in the Hello. It identifies the transport, so no two transports may use the same value,
  // and it may carry a parameter.
  uint32_t code = 0;

  Fd descriptor{};  // Passed to the acceptor. This needs a Unix socket.
  LinkFactory makeLink{};
};

// One instance serves the whole process. Its methods run under the control loop's lock, so they
// must not block. A transport that fails logs why and returns nothing, and the next one takes over.
class Transport {
 public:
  virtual ~Transport() = default;

  // The same as Link::kind() of its links.
  virtual std::string_view name() const = 0;

  // Prepares a member to accept links, before its peers see `self`. The member already listens on
  // self.ip and self.port. Returns any further listening socket, which the member keeps open.
  virtual std::shared_ptr<net::Listener::ListenSocket> listen(net::Listener& /*listener*/,
                                                              MemberInfo& /*self*/) const {
    return nullptr;
  }

  // Called on the thread that needs a link, before offer(). Unlike the other methods, it runs
  // without the control loop's lock, and may be slow.
  virtual void prepareToOffer() const {}

  // Sets up the dialer's end. Empty if this transport cannot link `rank` to `peer`.
  virtual std::optional<Offer> offer(const View& view, int rank, int peer) const = 0;

  // Sets up the acceptor's end. Empty if `code` belongs to another transport.
  virtual LinkFactory accept(int peer, uint32_t code, const Fd& descriptor) const = 0;
};

using Transports = std::span<const Transport* const>;

// All transports, in order of preference.
Transports registry();

}  // namespace multiworld::transport
