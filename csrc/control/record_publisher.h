#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "control/liveness_probe.h"
#include "membership/membership_node.h"
#include "store/record_refresher.h"
#include "store/store_worker.h"

namespace multiworld::control {

// Maintains the record of a world that has formed. Methods need the loop's lock, and handlers are
// called under it. Call close() before destroying the publisher.
class RecordPublisher {
 public:
  RecordPublisher(const LocalMember& localMember, std::shared_ptr<store::Store> store);
  RecordPublisher(RecordPublisher&&) = delete;

  // These forward to the Store. They need no lock, and must not be called after close().
  std::string location() const { return worker_->store().location(); }
  bool canReconnect() const { return worker_->store().canReconnect(); }
  bool isServedHere() const { return worker_->store().isServedHere(); }

  // Updates the record to `view`, unless the record is newer or belongs to another world that has
  // formed. A record that the store has lost is written only under the majority arbiter. Supersedes
  // a pending publish, whose `onDone` is then not called. With `onDone` it is a periodic check, and
  // ends early if Store::peek() finds the record up to date.
  void publish(ViewPtr view, uint32_t waiting, std::vector<Joiner> spares = {},
               std::function<void(store::RecordState)> onDone = {});

  // Proposes a view to the store arbiter. Calls `done` with the view that was chosen for the
  // proposal's epoch or a later one, or with null and the reason for the failure.
  void propose(ViewPtr proposal, std::function<void(ViewPtr, const StoreFailure&)> done);

  // Makes a RecordRestorer's write to the store arbiter.
  void restore(RestoreRequest request, std::function<void(const RestoreReply&)> done);

  // Call this once the member has left. Erases the record if all the other members have left too,
  // and releases the store. No handler is called afterwards.
  void close(uint64_t generation);

  // Waits briefly for the pending store calls.
  void await(EventLoop::Lock& lock) { worker_->await(lock); }

 private:
  ControlPlane& plane_;
  const std::string world_;
  const std::string ownAddress_;
  const LivenessProbe probe_;
  const std::shared_ptr<store::StoreWorker> worker_;
  bool warnedOfConflict_ = false;
  // The world has lost its name for good. It must not take the name back from its successor when
  // the store restarts.
  bool isSuperseded_ = false;
};

}  // namespace multiworld::control
