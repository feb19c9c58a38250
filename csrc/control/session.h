#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/thread.h"
#include "control/epoch_status.h"
#include "control/link_connector.h"
#include "control/local_member.h"
#include "control/program_status.h"
#include "control/wait_log.h"
#include "membership/gossip.h"

namespace multiworld::control {

// One member's control-plane state for one epoch. It watches the member's neighbours, forwards
// gossip, opens data links, and decides when the epoch is revoked. The engines report problems to
// it, and read the outcome from its EpochStatus.
//
// Any thread may call any method. Unless noted, a method takes the loop's lock if it needs it. Only
// awaitNeighbours() waits for a peer.
class Session {
 public:
  // The sessions of an epoch's sub-worlds, each with the rank in that epoch of each of its members.
  using Subsessions = std::vector<std::pair<const Session*, std::vector<int>>>;

  // The handlers run under the loop's lock, so they must not block or call the session.
  struct Handlers {
    std::function<void(LinkEnd)> onLink;
    std::function<void()> onStatusChange;  // The epoch was revoked, or a member left.
    std::function<Subsessions()> subsessions{};
  };

  Session(std::shared_ptr<LocalMember> localMember, View view);
  Session(Session&&) = delete;
  ~Session() { leave(); }

  const View& view() const { return view_; }
  const std::string& world() const { return world_; }
  int rank() const { return rank_; }
  const EpochStatus& status() const { return status_; }
  Duration heartbeatTimeout() const { return heartbeatTimeout_; }

  WaitLog& waits() { return waits_; }
  const WaitLog& waits() const { return waits_; }
  ProgramStatus& program() { return program_; }
  const ProgramStatus& program() const { return program_; }

  void start(Handlers handlers);

  // Waits until this member and its neighbours watch each other, after which no crash or leave can
  // go unnoticed. Throws JoinError if they do not. It also returns if a faster member has already
  // used the epoch and revoked it: that is a failure of the world, not of the join.
  void awaitNeighbours(Time deadline, const Interrupt& interrupt);

  // Revokes the epoch for every member, unless it has already ended.
  void revoke(Failure failure);
  void revokeLocked(Failure failure);  // For a caller that holds the loop's lock.

  // Tells the other members that this one leaves, and releases the LocalMember. No handler runs
  // afterwards. `unflushed` are TCP links to close once their data has been delivered.
  void leave(std::vector<Fd> unflushed = {});

  // Notes that the world has moved to a later epoch. leave() then gives that as the reason.
  void supersede() { superseded_ = true; }

  // Merges `update`, and forwards and acts on what is new in it. The caller holds the loop's lock.
  void applyGossip(const GossipUpdate& update);

  // The caller holds the loop's lock.
  const GossipState& gossip() const { return gossip_; }
  Subsessions subsessions() const {
    return handlers_.subsessions ? handlers_.subsessions() : Subsessions();
  }

  void openLink(int peer, Lane lane);

  // Reports that an operation needs `peer`, whose link has closed. The peer is not blamed yet: it
  // may have left, or be reacting to another member's failure. Gossip normally says which.
  void reportLostLink(int peer);

  // Counts a collective that this member has called, and returns its number. The first is 1.
  uint64_t nextSequence() { return called_.fetch_add(1, std::memory_order_relaxed) + 1; }
  uint64_t collectivesCalled() const { return called_.load(std::memory_order_relaxed); }

  // Reports that collective `number` has timed out. After a StragglerQuery, the epoch is revoked.
  // The culprits are the ranks that have not called the collective, or `awaited` if all have.
  // `what` is a clause such as "barrier #4 timed out after 2 s".
  void reportTimeout(uint64_t number, std::vector<int> awaited, std::string what);

 private:
  // The session's watches, timers and handlers in the control plane. They must be created and
  // destroyed under the loop's lock.
  struct Registrations {
    Subscription published;
    std::map<int, net::HeartbeatMonitor::Handle> watches;
    std::map<int, Subscription> suspicions;
    Subscription gossipTimer;
    Subscription stragglerQuery;
    Subscription outOfMemory;
    std::unique_ptr<LinkConnector> connector;
  };

  bool active() const { return localMember_ && !status_.ended(); }
  std::string onNewWatcher(MemberId watcher);
  void onNeighbourConnected();
  bool awaitsUnreachableMember() const;
  void failUnconnected(int peer);
  void watchNeighbours();
  std::string encodeGossip(const GossipUpdate& update) const;
  void onGossip(int peer, std::string_view bytes);
  void onLoss(int peer, net::LossReason reason, const std::string& why);
  void suspect(int peer, const std::string& why);
  void fail(Cause cause, int culprit, const std::string& what);
  void onOutOfMemory();
  void flushGossip();
  void broadcast(const GossipUpdate& update);

  ControlPlane& plane_;
  const std::string world_;
  const Duration heartbeatTimeout_;
  const View view_;
  const int rank_;
  EpochStatus status_;
  std::atomic<uint64_t> called_ = 0;
  std::atomic<bool> superseded_ = false;
  WaitLog waits_;
  ProgramStatus program_;

  // Guarded by the loop's lock.
  std::shared_ptr<LocalMember> localMember_;  // Null once this member has left.
  Handlers handlers_;
  GossipState gossip_;
  Registrations registrations_;
  std::set<int> unconfirmed_;        // Initial neighbours that have not confirmed our watch.
  std::set<int> notWatchingUs_;      // Initial neighbours that do not watch this member yet.
  std::set<int> replacements_;       // Replacements for departed neighbours, until they confirm.
  std::set<int> unreachable_;        // Those to which no connection could be opened.
  std::set<int> gone_;               // Members known to have died, frozen or left.
  bool isConnected_ = false;         // awaitNeighbours() has succeeded, so the epoch is in use.
  std::condition_variable changed_;  // Wakes awaitNeighbours().
};

}  // namespace multiworld::control
