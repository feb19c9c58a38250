#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "control/local_member.h"
#include "membership/message.h"

namespace multiworld::control {

// Carries a seat's letters, over the lines that heartbeats use. To write to a member is to watch
// its seat, so the sender learns if it is lost. Guarded by the loop's lock.
class MembershipMessenger {
 public:
  // The loop calls them.
  struct Handlers {
    std::function<void(MembershipMessage)> onMessage;
    std::function<void(MemberId)> onReached;
    std::function<void(MemberId, net::LossReason)> onLost;
  };

  MembershipMessenger(LocalMember& localMember, Handlers handlers);
  MembershipMessenger(MembershipMessenger&&) = delete;

  void watch(const MemberInfo& member);
  void send(const MemberInfo& member, const MembershipMessage& message);

  // Ends the watches that `isNeeded` rejects. Those that are not confirmed yet stay, since their
  // letters may not have left.
  void prune(const std::function<bool(MemberId)>& isNeeded);

 private:
  LocalMember& localMember_;
  const Handlers handlers_;
  Subscription published_;
  std::unordered_map<MemberId, net::HeartbeatMonitor::Handle> watches_;
  std::unordered_set<MemberId> confirmed_;
};

}  // namespace multiworld::control
