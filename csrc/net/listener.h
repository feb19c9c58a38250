#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "net/handshake.h"
#include "io/address.h"
#include "io/connection.h"

namespace multiworld::net {

// A dialer that has proved it holds the secret, and waits for its verdict.
class Arrival {
 public:
  Arrival(Hello hello, Transcript transcript, Connection connection);

  const Hello& hello() const { return hello_; }
  Fd takePassed() { return connection_.takePassed(); }

  // Give the result handlers, or release it, at once.
  Connection accept() &&;
  void refuse(Verdict verdict) &&;

 private:
  Hello hello_;
  Transcript transcript_;
  Connection connection_;
};

// Listens for all the members in this process, and takes the acceptor's side of their handshakes.
// Guarded by the loop's lock.
class Porter {
 public:
  // A listening socket, which closes with its last user.
  class Door {
   public:
    Door(Porter& porter, const Address& address);
    uint16_t port() const { return address_.port(); }

   private:
    void listen();
    void accept();

    Porter& porter_;
    const Fd socket_;
    const Address address_;
    Subscription waiting_;  // For a connection, or for the end of a pause.
  };

  struct Resident {
    std::string world;
    Key key;
    std::function<void(Arrival)> onArrival;
  };

  explicit Porter(EventLoop& loop) : loop_(loop) {}

  // The door on `address`, whose port, if it has one, is 0. Throws std::system_error.
  std::shared_ptr<Door> door(const Address& address);

  Subscription enrol(MemberId id, Resident resident);

  // Why connections cannot be accepted just now, as a clause; empty if they can.
  std::string shortage() const;

 private:
  struct Stranger {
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
  void judge(Stranger stranger, std::string_view proof);

  EventLoop& loop_;
  std::map<std::string, std::weak_ptr<Door>> doors_;  // By the bytes of the address.
  std::unordered_map<MemberId, Resident> residents_;
  std::map<uint64_t, Stranger> strangers_;  // Oldest first.
  uint64_t nextStranger_ = 0;
  int shortageError_ = 0;
  Time shortageEnds_;
};

}  // namespace multiworld::net
