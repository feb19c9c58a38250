#pragma once

// A line is the connection over which one process watches members in another. It serves all the
// worlds that the two share under one secret, so heartbeats do not grow with worlds.
//
// The watcher dials, and only the watcher hangs up. Everything that a watched member has to say
// travels in order on that one connection, so its goodbye or its revoke always arrives before the
// EOF of its exit. Lookout is the watching end and Beacon the watched end.

#include <cstdint>

#include "base/bytes.h"

namespace multiworld::control {

enum class LineFrame : uint8_t {
  // From the watcher:
  kWatch,    // watch id, member, epoch, watching member, heartbeat interval in nanoseconds
  kUnwatch,  // watch id
  // From the watched:
  kBeat,
  kNews,  // watch id, News; the first holds all the member knows, and confirms the watch
  kGone,  // watch id: the member or its epoch is not here, or no longer
  kCount,
};

// Room for news that names every rank of the largest world twice.
inline constexpr size_t kLineFrameLimit = kMiB;

}  // namespace multiworld::control
