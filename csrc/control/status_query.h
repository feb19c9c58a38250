#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/thread.h"
#include "control/status_report.h"
#include "io/event_loop.h"
#include "net/handshake.h"

namespace multiworld::control {

struct StatusTarget {
  std::string world;
  MemberInfo member;
};

struct StatusAnswer {
  enum class Outcome : uint8_t {
    kAnswered,
    kWrongSecret,
    kExited,      // Nothing listens at the member's address.
    kLeft,        // A process listens there, and is not this member.
    kFrozen,      // Its kernel took the connection, and the process did not answer in time.
    kNoRoute,     // No connection could be opened. `why` may give the reason.
    kUnreadable,  // It answered, but not with a report. `why` gives the reason.
  };

  Outcome outcome = Outcome::kNoRoute;
  std::string why{};
  std::optional<StatusReport> report{};
};

// Asks all targets for their StatusReport at once, and returns the answers in their order.
//
// It uses at most half of the descriptors that this process may have. If it therefore has to ask in
// turns, they share `timeout`. Throws std::system_error if it cannot open any socket, or whatever
// `interrupt` throws. The caller does not hold the loop's lock.
std::vector<StatusAnswer> queryStatus(EventLoop& loop, const std::vector<StatusTarget>& targets,
                                      const net::Key& key, Duration timeout,
                                      const Interrupt& interrupt = {});

}  // namespace multiworld::control
