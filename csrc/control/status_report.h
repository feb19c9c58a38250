#pragma once

// A member's answer to `multiworld status --live`. Times are ages, since hosts share no clock.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "control/wait_log.h"
#include "membership/view.h"

namespace multiworld::control {

struct StatusReport {
  static constexpr size_t kMaxSize = size_t{16} << 20;

  struct OpenWait {
    Wait::Kind kind{};
    std::string operation{};
    uint64_t sequence = 0;
    std::vector<int> peers{};
    Duration age{};
  };

  // The world itself, or one of its sub-worlds. All ranks are those of the world.
  struct Group {
    std::string name{};
    uint64_t collectives = 0;
    std::vector<int> ranks{};  // The members of a sub-world. Empty for the world itself.
    std::vector<OpenWait> waits{};
    std::vector<WaitLog::Share> shares{};
  };

  // A wait of the member's process in an unrelated world with the same secret.
  struct OutsideWait {
    std::string world{};
    std::string operation{};
    std::string peer{};  // The label of a member that it waits for, if one is known.
    Duration age{};
  };

  // A member that a regroup has left out.
  struct Departure {
    MemberInfo member{};
    uint64_t epoch = 0;  // Its last, in which it had `rank`.
    int rank = 0;
    std::optional<Cause> cause{};  // Empty if this member knows only that it is gone.
    std::string detail{};
    Duration age{};
  };

  Duration idle{};        // Since the program last used the world, or since it began to join.
  bool isMember = false;  // If not, the member is joining, and the fields below are not sent.

  uint64_t epoch = 0;
  int size = 0;
  std::optional<int64_t> step{};
  bool isBusy = false;
  std::optional<Failure> failure{};
  Duration failureAge{};
  std::vector<int> departed{};
  std::vector<Group> groups{};  // The world itself comes first.
  std::vector<OutsideWait> outsideWaits{};
  std::vector<Departure> departures{};  // Oldest first.

  std::string encode() const;

  // Throws ProtocolError. In the result, every rank is below `size` except those of departures, no
  // age is negative, and all text is printable.
  static StatusReport decode(std::string_view bytes);
};

}  // namespace multiworld::control
