#pragma once

// A line is the connection over which one process watches members in another. It serves all the
// worlds that the two share under one secret, so heartbeats do not grow with worlds.
//
// The watcher dials, and only the watcher hangs up. Everything that a watched member has to say
// travels in order on that one connection, so its goodbye or its revoke always arrives before the
// EOF of its exit. Lookout is the watching end and HeartbeatSender the watched end.

#include <cstdint>

#include "base/bytes.h"

namespace multiworld::net {

enum class ControlFrame : uint8_t {
  // From the watcher:
  kWatch,       // watch id, member, epoch, watching member, heartbeat interval in nanoseconds
  kUnwatch,     // watch id
  kMembership,  // watch id, bytes for the watched member
  // From the watched:
  kHeartbeat,
  kGossip,  // watch id, GossipUpdate; the first holds all the member knows, and confirms the watch
  kGone,    // watch id: the member or its epoch is not here, or no longer
  kCount,
};

// A watch with this epoch is of a member's seat, which outlasts its epochs.
inline constexpr uint64_t kAnyEpoch = ~uint64_t{0};

// Room for the view of the largest world.
inline constexpr size_t kControlFrameLimit = 64 * kMiB;

}  // namespace multiworld::net
