#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include "io/event_loop.h"
#include "net/handshake.h"

namespace multiworld::net {

// Why a watch has ended.
enum class LossReason : uint8_t {
  kClosed,       // The member's process closed the connection, or no longer listens.
  kUnreachable,  // No connection to its process could be opened.
  kSilent,       // Its process sent nothing for the heartbeat timeout.
  kGone,         // Its process is alive, but does not have the member or the epoch.
};

// The watching side of this process's control connections (control_connection.h). It opens them on
// demand, and reports members that exit or fall silent. Guarded by the loop's lock.
class HeartbeatMonitor {
 public:
  // The handlers run on the loop, and may start and end watches.
  struct Watch {
    Hello hello;  // Who watches whom, in which world and epoch.
    Duration timeout;
    std::function<void(std::string_view update)> onGossip;
    // Ends the watch. `why` is empty unless no connection could be opened.
    std::function<void(LossReason reason, const std::string& why)> onLoss;
    std::vector<std::string> unsent{};  // Messages queued until the connection is open.
  };

  // Destroying the handle ends the watch.
  struct Handle {
    Subscription subscription;
    // Sends a message to the watched member. Messages arrive in order, unless the watch ends.
    std::function<void(std::string message)> send;
  };

  explicit HeartbeatMonitor(EventLoop& loop) : loop_(loop) {}

  // Throws std::system_error if it needs a new connection and cannot create a socket.
  Handle watch(const MemberInfo& target, const Key& key, Watch watch);

 private:
  class ControlConnection;
  using Route = std::tuple<uint64_t, std::string, uint16_t, Key>;  // Process, IP, port and key.

  EventLoop& loop_;
  std::map<Route, std::weak_ptr<ControlConnection>> connections_;  // Owned by their watches.
  uint64_t nextWatch_ = 0;
};

}  // namespace multiworld::net
