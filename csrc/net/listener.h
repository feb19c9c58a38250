#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "io/address.h"
#include "io/connection.h"
#include "net/handshake.h"
#include "net/listen_options.h"

namespace multiworld::net {

// A connection whose dialer has been authenticated, and now waits to be accepted or refused.
class IncomingConnection {
 public:
  IncomingConnection(Hello hello, Transcript transcript, Connection connection);

  const Hello& hello() const { return hello_; }
  Fd takeReceivedFd() { return connection_.takeReceivedFd(); }

  // The caller must set the result's handlers or release it at once.
  Connection accept() &&;
  void refuse(HandshakeStatus status) &&;

 private:
  Hello hello_;
  Transcript transcript_;
  Connection connection_;
};

// Accepts connections for all the members in this process, runs the server side of the handshake,
// and hands each authenticated connection to the member that it names. Guarded by the loop's lock.
class Listener {
 public:
  // A listening socket. The members that listen on the same address share its ownership.
  class ListenSocket {
   public:
    ListenSocket(Listener& listener, Fd socket);
    const Address& address() const { return address_; }

   private:
    void listen();
    void accept();

    Listener& listener_;
    const Fd socket_;
    const Address address_;
    Subscription wakeup_;  // The socket's readiness, or the retry timer after an accept error.
  };

  struct Registration {
    std::string world;
    Key key;
    std::function<void(IncomingConnection)> onIncoming;
    // Dialers are given `advertised`, and therefore sign it. It stands only for the member's own
    // TCP socket, at `bound`. Otherwise a relay could lead from it to any socket of this process.
    Address bound{};
    std::optional<Address> advertised{};
    std::string refusedRelease{};  // See Listener::refusedRelease().
  };

  explicit Listener(EventLoop& loop) : loop_(loop) {}

  // Returns the socket that listens on `address`, and opens it if there is none. An IP address must
  // have port 0, and gets the first free port of `ports`. Throws std::system_error.
  std::shared_ptr<ListenSocket> listenSocket(const Address& address, const PortRange& ports = {});

  Subscription add(MemberId id, Registration registration);

  // Describes a recent failure of accept(), such as running out of descriptors. Empty if none.
  std::string acceptError() const;

  // An error clause if a process of another release has dialed member `id`. Otherwise empty.
  std::string refusedRelease(MemberId id) const;

 private:
  struct PendingConnection {
    Connection connection;
    Address localAddress;
    Subscription deadline;
    std::string hello;
    std::string challenge;
  };

  void startHandshake(Fd socket, const Address& localAddress);
  void onAcceptError(int error);
  void closeAsBusy(uint64_t id);
  void onFrame(uint64_t id, std::string_view frame);
  void noteOtherRelease(std::string_view frame);
  void authenticate(PendingConnection pending, std::string_view proof);

  EventLoop& loop_;
  std::map<std::string, std::weak_ptr<ListenSocket>> sockets_;  // By address and port range.
  std::unordered_map<MemberId, Registration> registrations_;
  std::map<uint64_t, PendingConnection> pending_;  // Unfinished handshakes, oldest first.
  uint64_t nextId_ = 0;
  int lastError_ = 0;
  Time errorExpiry_;
};

}  // namespace multiworld::net
