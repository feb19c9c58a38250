#pragma once

#include <functional>
#include <optional>
#include <string>

#include "io/address.h"
#include "io/connection.h"
#include "net/handshake.h"

namespace multiworld::net {

// The dialer's side of a handshake. Destroying it hangs up. Guarded by the loop's lock.
//
// It has no deadline: its owner knows how long the peer may take.
class Dialer {
 public:
  struct Result {
    HandshakeStatus status{};
    std::string why{};           // For kUnreachable and kIncompatible.
    bool nobodyListens = false;  // For kUnreachable: its host said so.
    Connection connection{};     // For kAccepted. Give it handlers, or release it, at once.
  };

  // Why a result other than kAccepted is final, as a predicate; empty if it is not.
  static std::string objection(const Result& result);

  // Called once, by the loop. It may destroy the Dialer.
  using Done = std::function<void(Result)>;

  // An empty `address` is unreachable. `pass` goes to the acceptor with the proof. Throws
  // std::system_error if no socket can be had.
  Dialer(EventLoop& loop, std::optional<Address> address, Hello hello, const Key& key, Done done,
         Fd pass = {});
  Dialer(Dialer&&) = delete;

 private:
  void connect();
  void reconnect();
  void onFrame(std::string_view frame);
  void onEnd(int error);
  void finish(Result result);

  EventLoop& loop_;
  const std::optional<Address> address_;
  const Hello hello_;
  const Key key_;
  const Fd pass_;
  Done done_;
  int attemptsLeft_ = 3;
  std::string sentHello_;
  std::optional<Transcript> transcript_;
  Connection connection_;
  Subscription pause_;
};

}  // namespace multiworld::net
