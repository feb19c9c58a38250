#pragma once

// Every fixed bound and wait of the NCCL engine, with its reason.

#include <cstddef>

#include "base/timing.h"

namespace multiworld::nccl {

// The first release whose abort and nonblocking mode this engine was written against.
inline constexpr int kOldestVersion = 22800;

// NCCL spins, deaf to an abort, when its own queues are full. Tasks beyond this many wait in ours.
inline constexpr size_t kMostInFlight = 32;

// Each channel takes memory and, while a kernel waits for a peer, a multiprocessor. Worlds are
// independent only while their kernels fit on the GPU together. NCCL_MAX_CTAS overrides this.
inline constexpr int kMostChannels = 32;

// The poller's period: just after a call went into NCCL, while any task is open, and otherwise.
inline constexpr Duration kLaunchPeriod = 20us;
inline constexpr Duration kBusyPeriod = 500us;
inline constexpr Duration kIdlePeriod = 100ms;

// A launch takes tens of microseconds. One that takes longer than this is connecting to a peer.
inline constexpr Duration kLaunchTime = 2ms;

// An abort lets a launch land first, so that an end event can be put behind its kernel.
inline constexpr Duration kLandingPatience = 50ms;

// NCCL's errors name no rank, and most follow from a death or an abort that the control plane is
// about to report with the culprit's name. It gets this long to do so.
inline constexpr Duration kBlamePatience = 250ms;

// A member that waits for the others to choose a device looks again after a tenth of the time it
// has waited, within these.
inline constexpr Duration kShortestConnectPause = 200us;
inline constexpr Duration kLongestConnectPause = 50ms;

// A task that has waited this long for the communicator earns a hint about the likely reason.
inline constexpr Duration kConnectWarningTime = 20s;

}  // namespace multiworld::nccl
