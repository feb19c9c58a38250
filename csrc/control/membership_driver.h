#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "control/launcher_notices.h"
#include "control/membership_messenger.h"
#include "control/record_publisher.h"
#include "control/session.h"
#include "control/stall_watch.h"
#include "control/store_loss_log.h"
#include "membership/membership_node.h"

namespace multiworld::control {

// Runs one member's MembershipNode on the control thread. It feeds the node with messages, time,
// the store's answers and the sessions' events, and carries out the node's actions. So the member
// votes and coordinates whether or not its program is in regroup().
//
// Unless noted, the methods take the loop's lock.
class MembershipDriver final : private Observer {
 public:
  explicit MembershipDriver(std::shared_ptr<LocalMember> localMember, JoinTerms terms = {});
  MembershipDriver(MembershipDriver&&) = delete;
  ~MembershipDriver() override;

  // Returns null once the driver has stopped.
  std::shared_ptr<LocalMember> localMember();

  // From now on, tells `multiworld run` what happens to this member. Call it before the join.
  void notifyLauncher();

  // The caller holds the loop's lock.
  const MembershipNode& node() const { return node_; }

  // The newcomers that this member knows of and for which there is no room, in the order of their
  // admission. The lowest living rank knows all. The caller holds the loop's lock.
  std::vector<Joiner> spares() const;

  // Asks the members of `view` to admit this newcomer, or cancels the request if `view` is null.
  // The caller holds the loop's lock. `onAdmitted` may be empty. It gets the latest view, which may
  // already have evicted this member again.
  void requestJoin(ViewPtr view, std::function<void(const ViewPtr&)> onAdmitted);

  // Adopts a view from the rendezvous, or one that the user forces. If `store` is null, the world
  // keeps its current store. Unless `keepsRecord`, the view is not written to the store.
  void installView(ViewPtr view, std::shared_ptr<store::Store> store = nullptr,
                   bool keepsRecord = true);

  // Waits briefly for the first view to be written to the store.
  void awaitRecord();

  // Returns the view that follows `epoch`, or null if no change is needed. Throws RegroupError or
  // EvictedError with a clause that gives the reason, or whatever `interrupt` throws.
  ViewPtr regroup(uint64_t epoch, Time deadline, const Interrupt& interrupt);

  // See StallWatch. setPaused() takes no lock.
  void watchStalls(StallLimits limits);
  void setPaused(bool isPaused) { stallWatch_.setPaused(isPaused); }

  // Has the next view leave out the member with this id, without waiting for it.
  void exclude(MemberId id);
  std::vector<MemberId> excluded();

  // Stops taking part in view changes. Call this before the last session leaves: only a member that
  // can no longer vote may abstain.
  void stop();

  // Releases the LocalMember and cleans up the store. Call this after the last session has left. If
  // `isBroken`, it does not wait for a store that another process serves.
  void close(bool isBroken);

 private:
  void onStart(Session& session) override;
  void onGossip(const Session& session, const GossipUpdate& update) override;
  void onLoss(const Session& session, int peer, net::LossReason reason) override;
  void onConflict(const Session& session, int peer) override;
  bool onLeave(const Session& session) override;

  bool isCurrent(const Session& session) const;
  StallWatch::Status stallStatus() const;
  bool isRecordKeeper() const;
  bool checkRecord(const store::RecordRefresher::Done& done);
  bool hasFirstRankLeft() const;
  bool noteRecordState(store::RecordState state);
  void markLost(MemberId id, net::LossReason reason);
  void stepSoon();
  void step();
  void proposeToStore(const ViewPtr& proposal);
  void restoreRecord(const RestoreRequest& request);
  void reportToSession();

  ControlPlane& plane_;

  // Guarded by the loop's lock.
  std::shared_ptr<LocalMember> localMember_;
  MembershipNode node_;
  StallWatch stallWatch_{plane_, [this] { return stallStatus(); }};
  Subscription observing_;
  std::optional<MembershipMessenger> messenger_;  // Empty once the driver has stopped.
  std::optional<LauncherNotices> notices_;
  std::optional<RecordPublisher> publisher_;
  std::optional<StoreLossLog> lossLog_;  // Empty unless the world's store is checked periodically.
  uint64_t recordGeneration_ = 0;        // A forced view has another generation, and no record.
  Subscription refreshing_;
  Subscription timer_;
  Subscription pruneTimer_;
  std::function<void(const ViewPtr&)> onAdmitted_;
  Session* session_ = nullptr;  // The latest session, until this member leaves it.
  PendingJoins pendingJoins_;   // The count of joiners that was last reported to session_.
  // The count of waiting newcomers and the spares that were last published in its epoch.
  std::pair<int, std::vector<Joiner>> published_;
  std::set<MemberId> lost_;  // The members of its view that this member has failed to reach.
  std::condition_variable changed_;
};

}  // namespace multiworld::control
