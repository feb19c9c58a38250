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

// How a watched member was lost.
enum class LossReason : uint8_t {
  kClosed,       // Its process closed the line without a goodbye, or no longer listens.
  kUnreachable,  // No line to its process could be opened.
  kSilent,       // Its process sent nothing for the timeout.
  kGone,         // Its process is there, and says that the member is not.
};

// The watching end of all of this process's lines (control_connection.h). Guarded by the loop's
// lock.
class HeartbeatMonitor {
  class ControlConnection;

 public:
  // The loop calls the handlers. They may start and end watches.
  struct Watch {
    Hello hello;  // Who watches whom, in which world and epoch.
    Duration timeout;
    std::function<void(std::string_view update)> onGossip;
    std::function<void(LossReason loss, const std::string& why)> onLoss;  // Ends the watch.
    std::vector<std::string> unsent{};  // Mail that waits for the line to open.
  };

  // Ends its watch when it is destroyed.
  struct Handle {
    Subscription subscription;
    // Sends bytes to the watched member, in order. They may be lost if the watch is.
    std::function<void(std::string mail)> send;
  };

  explicit HeartbeatMonitor(EventLoop& loop) : loop_(loop) {}

  // Throws std::system_error if a new line is needed and no socket can be had.
  Handle watch(const MemberInfo& target, const Key& key, Watch watch);

 private:
  using Route = std::tuple<uint64_t, std::string, uint16_t, Key>;  // Process, IP, port and key.

  EventLoop& loop_;
  std::map<Route, std::weak_ptr<ControlConnection>>
      lines_;  // Those in working order. Watches own them.
  uint64_t nextWatch_ = 0;
};

}  // namespace multiworld::net
