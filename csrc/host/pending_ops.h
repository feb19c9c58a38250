#pragma once

#include <memory>
#include <vector>

#include "control/session.h"
#include "host/executor.h"
#include "host/flight_recorder.h"
#include "host/link_set.h"
#include "transport/p2p_endpoint.h"

namespace multiworld::host {

// Everything that one member has under way on the host in one epoch, and what becomes of it when a
// peer leaves, a deadline passes or the epoch ends. It never waits; Engine decides which thread
// advances it, and when. Guarded by the engine's lock.
//
// No method throws. Whatever goes wrong revokes the epoch.
class PendingOps {
 public:
  explicit PendingOps(control::Session& session);

  void post(const std::shared_ptr<Collective>& collective);
  void post(const transport::MessagePtr& message);
  bool cancel(transport::Message& receive);
  std::vector<int> probe(int tag) const {
    return running_ ? running_->endpoint.sourcesOf(tag) : std::vector<int>();
  }

  // Takes in what the control plane has found: new links, and the end of the epoch.
  void absorbNews();

  // Does a bounded amount of work. Returns whether anything moved.
  bool advance();

  // The last step before sleeping on the poller, which it returns; or null if there is more to do
  // after all, or the epoch is over.
  std::shared_ptr<Poller> prepareSleep();

  // Revokes the epoch if an operation is overdue. Call it again at nextDeadline().
  void checkDeadlines(Time now);
  Time nextDeadline() const { return nextDeadline_; }

  // Whether an operation that peers may be waiting for, a send or a collective, is pending.
  bool owesPeers() const;

  // Leaves the epoch, and fails what is pending.
  void leave();

  bool ended() const { return !running_; }
  LinkSet& links() { return links_; }
  FlightRecorder& recorder() { return recorder_; }  // It has its own lock.
  bool isUnused() const { return sweepAt_ == 0 && !links_.hasPoller(); }
  const std::vector<std::shared_ptr<Operation>>& pending() const { return pending_; }

 private:
  struct Running {
    Running(int rank, LinkSet& links) : endpoint(rank), executor(rank, links) {}

    transport::P2pEndpoint endpoint;
    Executor executor;
  };

  bool admit(const std::shared_ptr<Operation>& operation);
  void guarded(const auto& action);
  bool advanceBoth();
  void checkStranded();
  void reportOverdue(const Operation& operation);
  void end();

  control::Session& session_;
  FlightRecorder recorder_;
  LinkSet links_;
  std::unique_ptr<Running> running_;                 // Null once the epoch has ended here.
  std::vector<std::shared_ptr<Operation>> pending_;  // Finished ones are swept out now and then.
  size_t sweepAt_ = 0;
  Time nextDeadline_ = kNever;

  uint64_t collectives_ = 0;
};

}  // namespace multiworld::host
