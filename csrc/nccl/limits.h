#pragma once

// The NCCL engine's limits and timeouts, each with its reason.

#include <cstddef>

#include "base/timing.h"

namespace multiworld::nccl {

// The oldest NCCL release whose ncclCommAbort behaviour this engine was written for.
inline constexpr int kOldestVersion = 22800;

// When NCCL's own work queues are full, it spins and ignores an abort. So a communicator has at
// most this many kernels in flight, and later ones wait in the Launcher's queue.
inline constexpr size_t kMaxInFlight = 32;

// The default for maxCTAs. Each channel uses memory, and occupies an SM while its kernel waits for
// a peer. Worlds are independent only while all their kernels fit on the GPU at once.
inline constexpr int kDefaultMaxChannels = 32;

// The shortest sleep of a polling loop, and the watchdog's period with and without pending tasks.
inline constexpr Duration kMinPollInterval = 20us;
inline constexpr Duration kBusyPeriod = 500us;
inline constexpr Duration kIdlePeriod = 100ms;

// While calls arrive faster than one per kBusyPeriod, the watchdog doubles its period up to this
// limit. A few large passes cost less than many small ones, and a waiting thread polls for itself.
inline constexpr Duration kMaxBusyPeriod = 8ms;

// The watchdog keeps its short period for this long after the last task, so that a steady series of
// calls never has to wake it.
inline constexpr Duration kWatchdogLinger = 10ms;

// An asynchronous transfer stops waiting for its launch once its communicator has launched nothing
// for this long. The in-flight transfers are then blocked on peers that may be waiting for the
// caller.
inline constexpr Duration kLaunchTimeout = 1s;

// An abort gives a thread that is inside NCCL this long to return. A thread that takes longer is
// blocked on a peer or a kernel, and only the abort flag will release it.
inline constexpr Duration kAbortDelay = 50ms;

// Parts of NCCL's connection setup ignore the abort flag. A task that is still inside NCCL this
// long after its epoch has ended fails without waiting for NCCL to return.
inline constexpr Duration kAbortTimeout = 2s;

// An NCCL error is reported only after this delay. It names no rank, and is usually the result of a
// peer's death or abort, which the control plane is about to report along with the culprit.
inline constexpr Duration kErrorReportDelay = 250ms;

// During the bootstrap, a member that waits for the others to choose a device polls at a tenth of
// the time that it has waited so far, clamped to this range.
inline constexpr Duration kMinConnectPollInterval = 200us;
inline constexpr Duration kMaxConnectPollInterval = 50ms;

// A member whose bootstrap has timed out gives the root this long to report the missing ranks.
inline constexpr Duration kRootReplyTimeout = 2s;

// If a member has not joined the world's communicator after this delay, a batch with at most
// kMaxPeersWithoutWorld peers uses pair communicators instead, at a cost of up to two per peer.
inline constexpr Duration kWorldConnectDelay = 2s;
inline constexpr size_t kMaxPeersWithoutWorld = 4;

// After a caller has waited this long for a communicator, a warning gives the likely reason.
inline constexpr Duration kConnectWarningTime = 20s;

}  // namespace multiworld::nccl
