#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "control/session.h"
#include "host/executor.h"
#include "host/flight_recorder.h"
#include "host/link_set.h"
#include "transport/p2p_endpoint.h"

namespace multiworld::host {

// One member's unfinished host operations in one epoch. This class decides what becomes of them
// when a peer leaves, a deadline passes or the epoch ends. It never waits: the Engine decides which
// thread advances it, and when. Guarded by the engine's lock.
//
// No method throws. Any error revokes the epoch.
class PendingOps {
 public:
  explicit PendingOps(control::Session& session);

  void post(const std::shared_ptr<CollectiveOp>& collective);
  void post(const transport::MessagePtr& message);
  bool cancel(transport::Message& receive);
  std::vector<int> probe(int tag) const {
    return running_ ? running_->endpoint.sourcesOf(tag) : std::vector<int>();
  }

  // Adopts the links that the control thread has opened, and notices the end of the epoch.
  void applyControlEvents();

  // Does a bounded amount of work. Returns whether any data moved.
  bool advance();
  bool advanceCollectives();

  // Asks the links for wake-ups, and returns the poller to sleep on. Returns null if more work has
  // turned up, or if the epoch has ended.
  std::shared_ptr<Poller> prepareSleep();

  // Revokes the epoch if an operation is overdue or a link is dead. Call it again at
  // nextDeadline().
  void checkDeadlines(Time now);
  Time nextDeadline() const { return std::min(nextDeadline_, links_.nextCheck()); }

  // Whether every operation is done.
  bool isIdle();

  // Whether a send or a collective is pending, which a peer may be waiting for.
  bool hasOutgoingWork() const;

  // Leaves the epoch, and fails the pending operations.
  void leave();

  bool ended() const { return !running_; }
  LinkSet& links() { return links_; }
  WaitTracker& waits() { return waits_; }
  FlightRecorder& recorder() { return recorder_; }  // It has its own lock.
  bool isUnused() const { return sweepAt_ == 0 && !links_.hasPoller(); }
  const std::vector<OperationPtr>& pending() const { return pending_; }

 private:
  struct Running {
    Running(int rank, LinkSet& links, WaitTracker& waits)
        : endpoint(rank), executor(rank, links, waits) {}

    transport::P2pEndpoint endpoint;
    Executor executor;
  };

  bool admit(const OperationPtr& operation);
  void guarded(const auto& action);
  bool advanceBoth();
  void checkEndedLinks();
  void reportTimeout(const Operation& operation);
  void end();

  control::Session& session_;
  FlightRecorder recorder_;
  LinkSet links_;
  WaitTracker waits_{session_};
  std::unique_ptr<Running> running_;   // Null once the epoch has ended here.
  std::vector<OperationPtr> pending_;  // Finished ones are swept out now and then.
  size_t sweepAt_ = 0;
  Time nextDeadline_ = kNever;

  uint64_t collectives_ = 0;
};

}  // namespace multiworld::host
