#pragma once

#include <functional>
#include <optional>
#include <string>

#include "io/address.h"
#include "io/connection.h"
#include "net/handshake.h"

namespace multiworld::net {

// Connects to a Listener and runs the client side of the handshake. Destroying it closes the
// connection. It has no timeout: the owner sets one. Guarded by the loop's lock.
class Dialer {
 public:
  struct Result {
    HandshakeStatus status{};
    std::string why{};           // For kUnreachable and kIncompatible.
    bool nobodyListens = false;  // For kUnreachable: the connection was refused or closed.
    bool wasClosed = false;      // For kUnreachable: it was opened, and then closed.
    Connection connection{};     // For kAccepted. Set its handlers or release it at once.
  };

  // Describes a failure that no retry can fix, as a phrase that follows the peer's name, such as
  // "has another secret". Returns an empty string for any other result.
  static std::string fatalReason(const Result& result);

  // Called once, by the loop. It may destroy the Dialer.
  using Done = std::function<void(Result)>;

  // An empty `address` results in kUnreachable. `fdToPass` is sent to the listener with the proof.
  // Throws std::system_error if no socket can be created.
  Dialer(EventLoop& loop, std::optional<Address> address, Hello hello, const Key& key, Done done,
         Fd fdToPass = {});
  Dialer(Dialer&&) = delete;

  // Whether the listener's kernel has yet to answer. It does so even for a frozen process, so this
  // tells a firewall or a wrong address from a member that is silent.
  bool isUnanswered() const { return !wasAnswered_ && !connection_.isConnected(); }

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
  const Fd fdToPass_;
  Done done_;
  int attemptsLeft_ = 3;
  bool wasAnswered_ = false;  // In an earlier attempt.
  std::string sentHello_;
  std::optional<Transcript> transcript_;
  Connection connection_;
  Subscription timer_;
};

}  // namespace multiworld::net
