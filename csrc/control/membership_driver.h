#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "control/membership_messenger.h"
#include "control/record_publisher.h"
#include "control/session.h"
#include "membership/membership_node.h"

namespace multiworld::control {

// Runs a seat's MembershipNode on the control thread: it gives it letters, time, the store and what
// the sessions find. So a member votes and convenes whether or not its program is in regroup().
//
// The methods take the loop's lock, except where noted.
class MembershipDriver final : private Observer {
 public:
  explicit MembershipDriver(std::shared_ptr<LocalMember> localMember);
  MembershipDriver(MembershipDriver&&) = delete;
  ~MembershipDriver() override;

  // Null once closed.
  std::shared_ptr<LocalMember> localMember();

  // For a newcomer's Rendezvous; these need the lock. `onAdmitted` may be empty. It gets the latest
  // view, which may already have left this member out again.
  void apply(ViewPtr view, std::function<void(const ViewPtr&)> onAdmitted);

  // This member belongs to `view`, which it had from founding or from its user. Without a store the
  // world keeps the one it has. Without `keepsRecord`, the view is not written to the store.
  void enter(ViewPtr view, std::shared_ptr<store::Store> store = nullptr, bool keepsRecord = true);

  // Gives the store a moment to take the view that this member has founded.
  void awaitRecord();

  // Returns the view after `epoch`, or null if nothing has to change. Throws RegroupError, with a
  // clause that says why, or what `interrupt` throws.
  ViewPtr regroup(uint64_t epoch, Time deadline, const Interrupt& interrupt);

  // Takes no further part. It must come before the last session's goodbye, which says so.
  void retire();

  // After that goodbye: gives up the seat, and tidies the store. If the world is broken, it does
  // not wait for a store that another process serves.
  void close(bool isBroken);

 private:
  void onStart(Session& session) override;
  void onGossip(const Session& session, const GossipUpdate& update) override;
  void onLoss(const Session& session, int peer, net::LossReason loss) override;
  void onSevered(const Session& session, int peer) override;
  bool onLeave(const Session& session) override;

  bool isCurrent(const Session& session) const;
  bool keepsTheRecord() const;
  void lose(MemberId id, net::LossReason loss);
  void stepSoon();
  void step();
  void askStore(const ViewPtr& proposal);
  void reportToSession();

  ControlPlane& plane_;

  // Guarded by the loop's lock.
  std::shared_ptr<LocalMember> localMember_;
  MembershipNode node_;
  Subscription observing_;
  std::optional<MembershipMessenger> messenger_;  // Empty once retired.
  std::optional<RecordPublisher> publisher_;
  uint64_t recorded_ = 0;  // The generation that its record is of. An imposed view has another.
  Subscription refreshing_;
  Subscription timer_;
  Subscription pruning_;
  std::function<void(const ViewPtr&)> onAdmitted_;
  Session* session_ = nullptr;  // The latest, until it is left.
  PendingJoins pendingJoins_;   // What that session has been told.
  std::set<MemberId> lost_;     // Its members that this one has failed to reach.
  std::condition_variable changed_;
};

}  // namespace multiworld::control
