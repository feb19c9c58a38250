#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "io/event_loop.h"
#include "net/dialer.h"

namespace multiworld::control {

// The processes that have not answered a join's LivenessProbe. A job that restarts finds the same
// vanished processes in the record of each of its groups, and should wait for them only once.
//
// Each is dialed again and again while joins ask about it, and is dropped at its first answer. So a
// process that was only paused or cut off does not lose the names of its other worlds. Guarded by
// the loop's lock.
class SilentProcesses {
 public:
  // In place of a time: the network has reported the host unreachable, so no wait would help.
  static constexpr Time kUnreachable = Time::min();

  explicit SilentProcesses(EventLoop& loop) : loop_(loop) {}

  // Notes that the process of `member` has answered no dial since `since`. Each further dial
  // gets `timeout` to be answered.
  void add(const MemberInfo& member, Time since, Duration timeout, net::Hello hello,
           const net::Key& key);

  // Returns nullopt unless the process of `member` is known to be silent.
  std::optional<Time> silentSince(const MemberInfo& member);

 private:
  using Route = std::tuple<uint64_t, std::string, uint16_t>;  // Process id, IP address and port.

  struct Entry {
    Time since;
    Time lastUse;
    Duration timeout;
    net::Hello hello;
    net::Key key;
    std::unique_ptr<net::Dialer> dialer{};
    Subscription timer{};
  };

  void dial(const Route& route);
  void dialAfter(const Route& route, Duration delay);

  EventLoop& loop_;
  std::map<Route, Entry> entries_;
};

}  // namespace multiworld::control
