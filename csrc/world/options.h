#pragma once

#include <optional>
#include <string>

#include "base/clock.h"
#include "net/listen_options.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld {

inline constexpr size_t kMaxNameSize = 255;
inline constexpr size_t kMaxMetadataSize = 256;

struct Options {
  std::string name;
  // With kAnyRank, the process joins a live world. If there is none, it takes part in creating one
  // of `size` members, unless `size` is 0.
  int rank = 0;
  int size = 1;
  std::string ip = "127.0.0.1";  // The one address to listen on.
  bool sharedMemory = true;
  Duration timeout = kForever;  // For one operation.
  Duration joinTimeout = std::chrono::seconds(300);
  Duration heartbeatTimeout = std::chrono::seconds(5);
  int minSize = 1;
  std::optional<Arbiter> arbiter{};  // By default the store, unless a member may be hosting it.
  std::string secret{};
  std::string metadata{};  // Shown to the other members, in this member's MemberInfo.
  std::string label{};     // By default the host's name and the process id.

  // False for a world that never regroups. Its record is then removed once it has formed, so none
  // is left behind when all its members die.
  bool keepsRecord = true;

  net::ListenOptions listen{};
  rendezvous::StatedSettings stated{};
  Duration settle = kForever;       // See JoinRequest.
  uint64_t spareOrder = 0;          // See JoinTerms::order.
  std::optional<Time> joinStart{};  // Set if the caller has used up part of joinTimeout.

  // Throws std::invalid_argument.
  void validate() const;
};

}  // namespace multiworld
