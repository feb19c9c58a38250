#pragma once

#include <functional>
#include <map>
#include <vector>

#include "control/local_member.h"
#include "rendezvous/bootstrap_state.h"
#include "rendezvous/peer_check.h"

namespace multiworld::rendezvous {

// The root's side of the bootstrap protocol (see bootstrap_state.h). Guarded by the loop's lock.
class BootstrapRoot {
 public:
  // Calls `onDone` once it has stored a view or an error in `state`.
  BootstrapRoot(control::LocalMember& localMember, BootstrapState& state,
                std::function<void()> onDone);
  BootstrapRoot(BootstrapRoot&&) = delete;

  MissingRanks missing() const;

  // Call this whenever the record is found to name this root, as it has done since `since`. Founds
  // the world if it needs nobody else, or if the request's `settle` has passed.
  void onOwnRecord(Time since);

 private:
  struct Joiner {
    Connection connection;
    int rank = -1;  // -1 until its join request is accepted.
    StatedSettings stated{};
  };

  void onIncoming(net::IncomingConnection incoming);
  void onFrame(uint64_t id, std::string_view frame);
  void onJoinRequest(uint64_t id, std::string_view frame);
  void onEnd(uint64_t id);
  void onPresenceChange();
  StatedSettings statedSoFar() const;
  std::string objectionTo(const StatedSettings& stated) const;
  void found();
  void checkPeers();
  void onPeersChecked(const std::string& failure);
  void sendView();
  void sendHeartbeat();
  void reject(std::string why);
  void sendToAll(const std::string& frame);

  control::LocalMember& localMember_;
  BootstrapState& state_;
  const std::function<void()> onDone_;
  std::map<uint64_t, Joiner> joiners_;
  uint64_t nextId_ = 0;
  std::map<int, MemberInfo> present_;  // By rank.
  std::vector<bool> seen_;
  std::optional<PeerCheck> peerCheck_;
  Time lastArrival_{};
  Subscription incoming_;
  Subscription missingRanksTimer_;
  Subscription heartbeatTimer_;
};

}  // namespace multiworld::rendezvous
