#pragma once

// A control connection carries heartbeats, gossip and membership messages between two processes.
// Each of its watches monitors one member of the other process. All worlds with the same secret
// share the connection, so the number of heartbeats does not grow with the number of worlds.
//
// The watcher (HeartbeatMonitor) dials, and only the watcher closes the connection. The watched
// side (HeartbeatSender) sends all its gossip in order on this one connection. So a member's leave
// or revoke always arrives before the EOF from its exit, which is then not mistaken for a crash.

#include <cstdint>

#include "base/bytes.h"

namespace multiworld::net {

enum class ControlFrame : uint8_t {
  // From the watcher, with the fields that follow the type:
  kWatch,       // watch id, member, epoch, watching member, heartbeat interval in nanoseconds
  kUnwatch,     // watch id
  kMembership,  // watch id, MembershipMessage for the watched member
  // From the watched side:
  kHeartbeat,
  kGossip,  // watch id, GossipUpdate. The first is a full snapshot, and confirms the watch.
  kGone,    // watch id. Ends the watch: the member or its epoch does not exist in this process.
  kCount,
};

// A watch with this epoch monitors the member itself, and so outlasts the member's epochs.
inline constexpr uint64_t kAnyEpoch = ~uint64_t{0};

// Large enough for the view of the largest world.
inline constexpr size_t kControlFrameLimit = 64 * kMiB;

}  // namespace multiworld::net
