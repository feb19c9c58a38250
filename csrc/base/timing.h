#pragma once

// Every fixed wait in the core, with its reason.

#include <chrono>

#include "base/clock.h"

namespace multiworld {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// A blocked caller looks for Ctrl-C this often: quick to a person, and rare enough to cost nothing.
inline constexpr Duration kInterruptPeriod = 50ms;

// Heartbeats per heartbeat_timeout. A freeze is then found within 1 + 1/kHeartbeatsPerTimeout
// timeouts.
inline constexpr int kHeartbeatsPerTimeout = 10;

// How long members have to answer the roll call that finds who is late for a collective.
inline constexpr Duration kStragglerQueryTimeout = 250ms;

// Departures and answers to a roll call are gathered this long before they are passed on, so that a
// large world that ends all at once sends few messages.
inline constexpr Duration kGossipDelay = 1ms;

// A convener gives answers and goodbyes this long to arrive before it acts on their absence.
inline constexpr Duration kCoordinatorGracePeriod = 250ms;

// A world with the majority arbiter looks this often for a store that is back and has forgotten it.
inline constexpr Duration kRecordRefreshPeriod = 1s;

// How much longer than heartbeat_timeout a data link may take to open.
inline constexpr Duration kLinkTimeout = 30s;

// A connection that has not proved itself by then is a stranger's. A slow member dials again.
inline constexpr Duration kHandshakeTimeout = 10s;

// A dialer that a crowded listener has dismissed comes back after this long.
inline constexpr Duration kRedialPause = 5ms;

// A listener rests this long when accept fails, since it would fail again at once.
inline constexpr Duration kAcceptPause = 100ms;

// A closed TCP link is asked every period whether it has delivered what it holds, up to its
// patience. The exit of the process waits a shorter time, and leaves the rest to the kernel.
inline constexpr Duration kLingerPeriod = 10ms;
inline constexpr Duration kLingerTimeout = 600s;
inline constexpr Duration kExitTimeout = 2s;

// A joining member asks the store again after a tenth of the time it has waited, within these.
inline constexpr Duration kShortestStorePause = 200us;
inline constexpr Duration kLongestStorePause = 200ms;

// Once the record names a founder, the join goes on without the store, which is asked only in case
// another has taken over.
inline constexpr Duration kFormingStorePause = 10ms;

// Whatever accepts a connection and then says nothing for this long is no TCPStore, or is frozen.
// A TCPStore stops to look up each new client's name, and resolvers try twice, for 5 s each.
inline constexpr Duration kStoreTimeout = 12s;

// A file store is polled this often, for its lock or for a key. A join waits so long for the lock
// before it notes the obstacle and tries again.
inline constexpr Duration kFileStorePause = 10ms;
inline constexpr Duration kJoinLockTimeout = 100ms;

// A member closes the control connections that it opened for a regroup once it has had nothing to
// send for this long, by when its last messages have arrived.
inline constexpr Duration kIdleWatchTimeout = 1s;

// A thread that has run out of memory waits this long before it tries again.
inline constexpr Duration kOutOfMemoryPause = 10ms;

// However short a join's timeout, it gives DNS this long before it blames it.
inline constexpr Duration kShortestLookupTimeout = 1s;

// A store that has answered this recently is taken to be there still.
inline constexpr Duration kStoreProbePeriod = 100ms;

// Another rank 0 may be just starting or stopping a store on the port, so it is called busy only
// once it has been unusable for this long.
inline constexpr Duration kBusyPortTimeout = 1s;

// Rank 0 tells waiting members who is missing at most this often, to keep a join linear.
inline constexpr Duration kMissingRanksPeriod = 20ms;

// It also shows them this often that it is running, so that they can tell whom to blame for a join
// that times out.
inline constexpr Duration kBootstrapHeartbeatPeriod = 100ms;

// A join logs who is missing after this long, and whenever its wait has doubled. Members often
// start some seconds apart, so only later notes are warnings.
inline constexpr Duration kFirstJoinLogDelay = 2s;
inline constexpr Duration kJoinWarningDelay = 30s;

// How long leaving waits for the store to forget the world, and for pending work that has stopped
// moving. Both are courtesies: leaving needs nobody's help.
inline constexpr Duration kLeaveTimeout = 250ms;

// How long leaving waits in all for pending work that keeps moving.
inline constexpr Duration kFlushTimeout = 10s;

// A waiter spins, then yields its core, then sleeps. Sleeping and waking cost some tens of
// microseconds, so it is worth avoiding for about as long as a peer takes to fill a ring.
inline constexpr Duration kSpinTime = 5us;
inline constexpr Duration kYieldTime = 200us;

// A yield that takes this long has lost the core to a thread that computes. The waiter then sleeps
// instead, for at most so long before it tries again.
inline constexpr Duration kSlowYield = 1ms;
inline constexpr Duration kMaxYieldBackoff = 500ms;

// The progress thread serves one world this long before it turns to the next.
inline constexpr Duration kProgressTurn = 250us;

// Most operations are waited for at once, so the progress thread is not woken for each. While
// callers are active it looks for unattended work every tick; after some quiet ticks it sleeps.
inline constexpr Duration kProgressTick = 1ms;
inline constexpr int kQuietTicks = 20;

// A callback that has run this long no longer holds up those of other worlds, and a thread that
// was started for that reason ends after this much idleness.
inline constexpr Duration kSlowCallback = 10ms;
inline constexpr Duration kSpareThreadIdleTimeout = 1s;

}  // namespace multiworld
