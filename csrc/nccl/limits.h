#pragma once

// Every fixed bound and wait of the NCCL engine, with its reason.

#include <cstddef>

#include "base/timing.h"

namespace multiworld::nccl {

// The first release whose abort this engine was written against.
inline constexpr int kOldestVersion = 22800;

// When NCCL's own queues are full it spins and ignores an abort. So each communicator gets at most
// this many kernels at a time, and later ones wait in our queue.
inline constexpr size_t kMostInFlight = 32;

// Each channel takes memory and, while a kernel waits for a peer, a multiprocessor. Worlds are
// independent only while their kernels fit on the GPU together.
inline constexpr int kDefaultMaxChannels = 32;

// The shortest pause of a polling loop, and the watchdog's period with and without open tasks.
inline constexpr Duration kShortestPause = 20us;
inline constexpr Duration kBusyPeriod = 500us;
inline constexpr Duration kIdlePeriod = 100ms;

// While calls come faster than one per kBusyPeriod, the watchdog doubles its period up to this. Few
// large passes cost less than many small ones, and a thread that waits does its own.
inline constexpr Duration kLongestBusyPeriod = 8ms;

// The watchdog keeps its short period this long after the last task, so that a steady stream of
// calls never has to wake it.
inline constexpr Duration kWatchdogLinger = 10ms;

// An asynchronous transfer stops waiting for its launch once its communicator has launched nothing
// for this long. The queue is then full of transfers whose peer may be waiting for the caller.
inline constexpr Duration kLaunchTimeout = 1s;

// An abort gives a thread that is inside NCCL this long to return. A thread that takes longer is
// waiting for a peer or a kernel, and only the abort will release it.
inline constexpr Duration kAbortDelay = 50ms;

// Some of NCCL's set-up ignores an abort. A task that is still inside NCCL this long after its
// epoch ended fails without waiting for NCCL to return.
inline constexpr Duration kAbortTimeout = 2s;

// NCCL's errors name no rank, and most follow from a death or an abort that the control plane is
// about to report with the culprit's name. It gets this long to do so.
inline constexpr Duration kBlameDelay = 250ms;

// A member that waits for the others to choose a device looks again after a tenth of the time it
// has waited, within these.
inline constexpr Duration kShortestConnectPause = 200us;
inline constexpr Duration kLongestConnectPause = 50ms;

// A member whose connect has timed out gives the root this long to name those who are missing.
inline constexpr Duration kRootReplyTimeout = 2s;

// If some member has not come to form the world's communicator after this long, a batch with at
// most so many peers does without it. Each peer then costs up to two more communicators.
inline constexpr Duration kWorldConnectDelay = 2s;
inline constexpr size_t kMostPeersWithoutWorld = 4;

// A caller that has waited this long for a communicator is told the likely reason.
inline constexpr Duration kConnectWarningTime = 20s;

// How often an engine that is waiting looks for messages from an older release.
inline constexpr Duration kCompatibilityPeriod = 250ms;

}  // namespace multiworld::nccl
