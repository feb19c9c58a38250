#pragma once

// Every fixed timeout, period and delay of the core, with its reason.

#include <chrono>

#include "base/clock.h"

namespace multiworld {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// ---- Failure detection and membership ----

// A frozen member is detected within (1 + 1 / kHeartbeatsPerTimeout) * heartbeat_timeout.
inline constexpr int kHeartbeatsPerTimeout = 10;
// How long members have to answer the query that finds who is late for a collective.
inline constexpr Duration kStragglerQueryTimeout = 250ms;
// A member that keeps the others waiting expires within a tenth after its timeout, which is four of
// these checks. The least period bounds their cost.
inline constexpr int kStallChecksPerTimeout = 40;
inline constexpr Duration kMinStallCheckPeriod = 5ms;
// Batching delay for gossip, so that a large world whose members all leave sends few messages.
inline constexpr Duration kGossipDelay = 1ms;
// How long a coordinator waits for replies and leave messages before it acts on their absence.
inline constexpr Duration kCoordinatorGracePeriod = 250ms;
// How long a regroup waits for a spare whose turn it is: this fraction of the heartbeat timeout,
// which says how long a process may stall, and no less than the minimum.
inline constexpr int kSparePollsPerTimeout = 20;
inline constexpr Duration kMinSparePollTimeout = 250ms;
// Idle time before a regroup's connections are closed. Their last messages have arrived by then.
inline constexpr Duration kIdleWatchTimeout = 1s;

// ---- Connections ----

// Unauthenticated connections are closed after this long. A slow member reconnects.
inline constexpr Duration kHandshakeTimeout = 10s;
// How much longer than heartbeat_timeout a data link may take to open.
inline constexpr Duration kLinkTimeout = 30s;
// Keepalive period of every TCP connection, far below the minutes after which firewalls forget an
// idle one. The kernel gives up after 127 probes, which is later than it gives up on sent data.
inline constexpr Duration kKeepalivePeriod = 10s;
// The least time in which a dead data link is found. The kernel probes at most once a second, and
// one lost probe must not end a link.
inline constexpr Duration kMinDeadLinkTimeout = 4s;
// How often a data link is checked within the time in which it must be found dead.
inline constexpr int kChecksPerLinkTimeout = 20;
// Delay before reconnecting to a listener that had too many pending connections.
inline constexpr Duration kReconnectDelay = 5ms;
// Delay after accept(2) fails, because an immediate retry would fail too.
inline constexpr Duration kAcceptRetryDelay = 100ms;
// How often, and for how long, a closed TCP link is polled until its data is acknowledged.
inline constexpr Duration kLingerPeriod = 10ms;
inline constexpr Duration kLingerTimeout = 600s;

// ---- Stores ----

// Timeout of a TCP store request. Torch's server blocks while it resolves each new client's name,
// and a resolver tries twice, for 5 s each.
inline constexpr Duration kStoreTimeout = 12s;
// A store that has answered this recently is assumed reachable, which saves a connection probe.
inline constexpr Duration kStoreProbePeriod = 100ms;
// How often a process checks that a store is still there, and has its records.
inline constexpr Duration kRecordRefreshPeriod = 1s;
// How often, and for how long, a process without descriptors waits for its store's server to close
// the connections that were shed. The server needs microseconds, unless it is waiting for DNS.
inline constexpr Duration kSheddingPollInterval = 1ms;
inline constexpr Duration kSheddingTimeout = 1s;
// How often a file store is polled for its lock or for a key.
inline constexpr Duration kFileStorePollInterval = 10ms;

// ---- Joining ----

// A joining member polls the store at a tenth of the time it has waited, within these bounds.
inline constexpr Duration kMinStorePollInterval = 200us;
inline constexpr Duration kMaxStorePollInterval = 200ms;
// The lower bound once the record names a bootstrap root. Polling then only detects a new root.
inline constexpr Duration kFormingPollInterval = 10ms;
// The least time that a member in a record gets to answer. A process that has been silent may be
// back.
inline constexpr Duration kMinProbeTimeout = 50ms;
// The least interval between the dials of a process that a record names, and that has not answered.
inline constexpr Duration kSilentProcessDialPeriod = 1s;
// How long that goes on after the last join that met it. A job may load a model between two groups.
inline constexpr Duration kSilentProcessRetention = 300s;
// Timeout for a file store's lock. It is short so that a join that times out can blame the lock.
inline constexpr Duration kJoinLockTimeout = 100ms;
// The least time that DNS gets, so that a very short join timeout is not blamed on DNS.
inline constexpr Duration kMinLookupTimeout = 1s;
// The longest pause between lookups of a name that does not exist yet. Every member makes them.
inline constexpr Duration kMaxLookupInterval = 500ms;
// The longest pause between polls for a report that the bootstrap root cannot be reached.
inline constexpr Duration kMaxDialReportInterval = 500ms;
// How long a first epoch waits for a member that refuses connections to connect itself, and so
// learn why the world does not form. Within these bounds it is a fifth of the heartbeat timeout,
// which says how long a member may stall. The wait is in vain if that member has died.
inline constexpr Duration kMinUnreachableGracePeriod = 2s;
inline constexpr Duration kMaxUnreachableGracePeriod = 10s;
// How long a busy port or a closing record may just be another member starting or stopping.
inline constexpr Duration kBusyPortTimeout = 1s;
// The least interval between the root's lists of missing ranks, which keeps a join's cost linear.
inline constexpr Duration kMissingRanksPeriod = 20ms;
// The root's heartbeat period. A member whose join times out can then tell if the root is frozen.
inline constexpr Duration kBootstrapHeartbeatPeriod = 100ms;
// A join logs the missing ranks after this long, and again whenever its wait has doubled.
inline constexpr Duration kFirstJoinLogDelay = 2s;
// Those log lines become warnings only after this long, since members often start seconds apart.
inline constexpr Duration kJoinWarningDelay = 30s;

// ---- Leaving ----

// How long leaving waits for store cleanup, or for pending work that makes no progress. Both are
// best effort: leaving must not depend on another process.
inline constexpr Duration kLeaveTimeout = 250ms;
// The total time that leaving waits for pending work that does make progress.
inline constexpr Duration kFlushTimeout = 10s;
// The limit on each wait at process exit. The kernel delivers whatever TCP data is left.
inline constexpr Duration kExitTimeout = 2s;

// ---- Live status ----

// The least time that a member gets to answer, when many have to be asked in turns.
inline constexpr Duration kMinStatusTimeout = 200ms;
// The time constant with which earlier waits stop counting towards a member's being slow.
inline constexpr Duration kRecentWaits = 30s;
// How long a caller may take between two slices of one wait, in which it checks for Ctrl-C.
inline constexpr Duration kWaitRenewalDelay = 250ms;

// ---- Waiting and background threads ----

// How often a blocked caller checks for Ctrl-C: prompt to a person, and too rare to cost anything.
inline constexpr Duration kInterruptPeriod = 50ms;
// A waiter spins, then yields, then sleeps. Sleeping and waking cost tens of microseconds, so the
// waiter stays awake for about as long as a peer takes to fill a ring.
inline constexpr Duration kSpinTime = 5us;
inline constexpr Duration kYieldTime = 200us;
// A yield this slow has lost the core to a busy thread. The waiter then sleeps instead of yielding,
// for a backoff period of at most kMaxYieldBackoff.
inline constexpr Duration kSlowYield = 1ms;
inline constexpr Duration kMaxYieldBackoff = 500ms;
// The progress thread's time slice for one world.
inline constexpr Duration kProgressTimeSlice = 250us;
// Most operations are waited for at once, so submitting one does not wake the progress thread. That
// thread polls for work every tick instead, and sleeps after this many idle ticks.
inline constexpr Duration kProgressTick = 1ms;
inline constexpr int kMaxIdleTicks = 20;
// After a callback has run this long, a spare thread takes over the callbacks of other worlds.
inline constexpr Duration kSlowCallback = 10ms;
inline constexpr Duration kSpareThreadIdleTimeout = 1s;
// Delay before a thread that ran out of memory tries again.
inline constexpr Duration kOutOfMemoryRetryDelay = 10ms;

}  // namespace multiworld
