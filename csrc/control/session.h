#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "base/thread.h"
#include "control/epoch_status.h"
#include "control/link_connector.h"
#include "control/local_member.h"
#include "membership/gossip.h"

namespace multiworld::control {

// One member's part in one epoch, on the control plane: it watches its neighbours, passes on news,
// opens data links, and decides the epoch's EpochStatus. Engines report to it and read the
// EpochStatus.
//
// Any thread may call any method; those that need the loop's lock take it. None waits for a peer,
// except awaitNeighbours.
class Session {
 public:
  // Called under the loop's lock, so they must not block or call the session.
  struct Handlers {
    std::function<void(LinkEnd)> onLink;
    std::function<void()> onStatusChange;  // The epoch was revoked, or a member left.
  };

  Session(std::shared_ptr<LocalMember> localMember, View view);
  Session(Session&&) = delete;
  ~Session() { leave(); }

  const View& view() const { return view_; }
  int rank() const { return rank_; }
  const EpochStatus& status() const { return status_; }
  Duration heartbeatTimeout() const { return heartbeatTimeout_; }

  void start(Handlers handlers);

  // Returns once this member and its neighbours watch each other, so that no later death or goodbye
  // can go unheard; or once the epoch has broken in the hands of another. Throws JoinError.
  void awaitNeighbours(Time deadline, const Interrupt& interrupt);

  // Breaks the epoch for every member, unless it is over already.
  void revoke(Failure failure);
  void revokeLocked(Failure failure);  // For a caller that holds the loop's lock.

  // Says goodbye and lets go of the seat. No handler runs afterwards. `unflushed` are TCP links
  // whose data must still reach the peers.
  void leave(std::vector<Fd> unflushed = {});

  // The world has moved on to a later epoch, which is what leave() will now say to pending work.
  void supersede() { superseded_ = true; }

  // Records news that this member has made, and passes it on. It needs the loop's lock.
  void learn(const GossipUpdate& update);

  void openLink(int peer, Lane lane);

  // An operation needs `peer`, whose link has ended. That alone blames nobody: the peer may have
  // left, or closed the link because someone else failed. The control plane normally knows why.
  void reportLostLink(int peer);

  // Counts a collective that this member has called, and returns its number, from 1.
  uint64_t numberCollective() { return called_.fetch_add(1, std::memory_order_relaxed) + 1; }
  uint64_t collectivesCalled() const { return called_.load(std::memory_order_relaxed); }

  // Collective `number` has timed out. Revokes the epoch after a roll call, which finds who is
  // late; if nobody is, `awaited` are blamed. `what` is a clause such as "barrier #4 timed out
  // after 2 s".
  void reportOverdue(uint64_t number, std::vector<int> awaited, std::string what);

 private:
  // What the session holds in the plane. It is made and destroyed under the lock.
  struct Registrations {
    Subscription published;
    std::map<int, net::HeartbeatMonitor::Handle> watches;
    std::map<int, Subscription> suspicions;
    Subscription telling;
    Subscription stragglerQuery;
    Subscription outOfMemory;
    std::unique_ptr<LinkConnector> connector;
  };

  bool active() const { return localMember_ && !status_.ended(); }
  std::string greet(MemberId watcher);
  void watchNeighbours();
  std::string seal(const GossipUpdate& update) const;
  void onGossip(int peer, std::string_view sealed);
  void onLoss(int peer, net::LossReason loss, const std::string& why);
  void suspect(int peer, const std::string& why);
  void fail(Cause cause, int culprit, const std::string& predicate);
  void onOutOfMemory();
  void wakeJoiner();
  void tell();

  ControlPlane& plane_;
  const std::string world_;
  const Duration heartbeatTimeout_;
  const View view_;
  const int rank_;
  EpochStatus status_;
  std::atomic<uint64_t> called_ = 0;
  std::atomic<bool> superseded_ = false;

  // Guarded by the loop's lock.
  std::shared_ptr<LocalMember> localMember_;  // Null once this member has left.
  Handlers handlers_;
  GossipState gossip_;
  Registrations registrations_;
  std::set<int> unheard_;     // First neighbours that have not confirmed our watch.
  std::set<int> unwatching_;  // First neighbours that do not watch us yet.
  std::set<int> standIns_;    // Later neighbours that have not confirmed our watch.
  std::set<int> lost_;        // Members known to have died, frozen or left.
  bool isLinked_ = false;     // With all first neighbours, so the program has the epoch.
  bool joinerHasNews_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::control
