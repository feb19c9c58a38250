#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "io/address.h"
#include "io/connection.h"
#include "net/handshake.h"

namespace multiworld::net {

// A dialer that has proved it holds the secret, and waits for its verdict.
class IncomingConnection {
 public:
  IncomingConnection(Hello hello, Transcript transcript, Connection connection);

  const Hello& hello() const { return hello_; }
  Fd takePassed() { return connection_.takePassed(); }

  // Give the result handlers, or release it, at once.
  Connection accept() &&;
  void refuse(HandshakeStatus status) &&;

 private:
  Hello hello_;
  Transcript transcript_;
  Connection connection_;
};

// Listens for all the members in this process, and takes the acceptor's side of their handshakes.
// Guarded by the loop's lock.
class Listener {
 public:
  // A listening socket, which closes with its last user.
  class ListenSocket {
   public:
    ListenSocket(Listener& listener, const Address& address);
    uint16_t port() const { return address_.port(); }

   private:
    void listen();
    void accept();

    Listener& listener_;
    const Fd socket_;
    const Address address_;
    Subscription waiting_;  // For a connection, or for the end of a pause.
  };

  struct Registration {
    std::string world;
    Key key;
    std::function<void(IncomingConnection)> onIncoming;
  };

  explicit Listener(EventLoop& loop) : loop_(loop) {}

  // The door on `address`, whose port, if it has one, is 0. Throws std::system_error.
  std::shared_ptr<ListenSocket> door(const Address& address);

  Subscription add(MemberId id, Registration registration);

  // Why connections cannot be accepted just now, as a clause; empty if they can.
  std::string shortage() const;

 private:
  struct PendingConnection {
    Connection connection;
    Address door;
    Subscription deadline;
    std::string hello;
    std::string challenge;
  };

  void greet(Fd socket, const Address& door);
  void onShortage(int error);
  void makeRoom();
  void dismiss(uint64_t id);
  void onFrame(uint64_t id, std::string_view frame);
  void judge(PendingConnection stranger, std::string_view proof);

  EventLoop& loop_;
  std::map<std::string, std::weak_ptr<ListenSocket>> doors_;  // By the bytes of the address.
  std::unordered_map<MemberId, Registration> registrations_;
  std::map<uint64_t, PendingConnection> strangers_;  // Oldest first.
  uint64_t nextStranger_ = 0;
  int shortageError_ = 0;
  Time shortageEnds_;
};

}  // namespace multiworld::net
