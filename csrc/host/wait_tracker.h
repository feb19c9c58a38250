#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "control/session.h"
#include "transport/message.h"

namespace multiworld::host {

// Part of the header of a collective's message: its sender has just waited this long for `rank`.
struct Delay {
  uint16_t rank = 0;
  uint16_t length = 0;  // The upper half of a float of seconds. Zero if there was no wait.
};

// Follows the host engine's waits, and writes them to the session's WaitLog.
//
// A wait begins only when the engine is about to sleep, so an operation whose peers are prompt
// costs a few tests of a flag. In a collective, the peer that a rank waits for may itself be
// waiting. Its message then carries a Delay, and that much of the wait is charged to the rank that
// it names.
//
// Guarded by the engine's lock.
class WaitTracker {
 public:
  explicit WaitTracker(control::Session& session) : session_(session), log_(session.waits()) {}

  // ---- Collectives. `number` is CollectiveOp::hostSequence. ----

  // The collective can do nothing until `wait.peers` act. If `forHeaders`, their messages have not
  // begun.
  void onBlocked(control::Wait wait, uint64_t number, bool forHeaders);

  void onHeader(int peer, Delay delay) {
    if (!open_.empty()) settle(peer, delay);
  }

  // The collective has moved some data.
  void onProgress() {
    if (!open_.empty() && !forHeaders_) settleAll();
  }

  // What to tell `peer` in a message of collective `number`.
  Delay delayFor(int peer, uint64_t number) {
    return latest_.length == Duration::zero() ? Delay() : relay(peer, number);
  }

  // ---- Transfers ----

  // A thread is about to sleep for `operation`, until `until` at the latest.
  void onSleep(const OperationPtr& operation, Time until);

  // Looks among the newest of the `pending` operations for a transfer that a callback waits for.
  void findBackgroundWait(std::span<const OperationPtr> pending);

  // Movement ends a wait too, or a long transfer would look like a deadlock between its two ends.
  void checkTransfers(bool haveMoved) {
    if (blocking_.message && (haveMoved || blocking_.message->done())) settle(blocking_);
    if (background_.message && (haveMoved || background_.message->done())) settle(background_);
  }

  // The epoch has ended. The open waits are charged to the culprits, if it names any.
  void onEnd();

 private:
  struct TransferWait {
    control::Wait::Kind kind{};
    transport::MessagePtr message{};
    Time since{};
    Time expiry = kNever;
  };

  // The wait that outgoing messages report.
  struct Latest {
    int rank = 0;
    Duration length{};
    Time end{};
    uint64_t number = 0;
  };

  void settle(int peer, Delay delay);
  void settleAll();
  void charge(int rank, Time start, Time end);
  Delay relay(int peer, uint64_t number);
  void show(const TransferWait& wait);
  void settle(TransferWait& wait);

  control::Session& session_;
  control::WaitLog& log_;

  std::map<int, Time> open_;  // The peers that the front collective waits for, and since when.
  bool forHeaders_ = false;
  uint64_t number_ = 0;
  Latest latest_;

  TransferWait blocking_{control::Wait::Kind::kTransfer};
  TransferWait background_{control::Wait::Kind::kBackground};
};

}  // namespace multiworld::host
