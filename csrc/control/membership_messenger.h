#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "control/local_member.h"
#include "membership/message.h"

namespace multiworld::control {

// Sends and receives one member's membership messages over the control connections. Sending to a
// member also watches it, so that the sender learns of its loss. Guarded by the loop's lock.
class MembershipMessenger {
 public:
  // The handlers run on the loop.
  struct Handlers {
    std::function<void(MembershipMessage)> onMessage;
    std::function<void(MemberId)> onReached;
    std::function<void(MemberId, net::LossReason)> onLost;
  };

  MembershipMessenger(LocalMember& localMember, Handlers handlers);
  MembershipMessenger(MembershipMessenger&&) = delete;

  void watch(const MemberInfo& member);
  void send(const MemberInfo& member, const MembershipMessage& message);

  // Ends the watches that `isNeeded` rejects. Unconfirmed watches stay, because their messages may
  // still be queued.
  void prune(const std::function<bool(MemberId)>& isNeeded);

 private:
  void receive(MembershipMessage message);

  LocalMember& localMember_;
  const Handlers handlers_;
  Subscription published_;
  std::unordered_map<MemberId, net::HeartbeatMonitor::Handle> watches_;
  std::unordered_set<MemberId> confirmed_;
  std::unordered_set<MemberId> newcomers_;  // They have asked to join, and are not yet reached.
};

}  // namespace multiworld::control
