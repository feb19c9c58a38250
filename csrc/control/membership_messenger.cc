#include "control/membership_messenger.h"

#include <system_error>

#include "base/log.h"
#include "net/control_connection.h"
#include "net/listen_options.h"

namespace multiworld::control {

MembershipMessenger::MembershipMessenger(LocalMember& localMember, Handlers handlers)
    : localMember_(localMember), handlers_(std::move(handlers)) {
  published_ = localMember_.plane().heartbeatSender.publish(
      {localMember_.info().id, net::kAnyEpoch}, [](MemberId) { return std::string(); },
      [this](std::string_view bytes) { receive(MembershipMessage::decode(bytes)); });
}

void MembershipMessenger::receive(MembershipMessage message) {
  if (message.kind == MembershipMessage::Kind::kJoinRequest &&
      !confirmed_.contains(message.from.id)) {
    newcomers_.insert(message.from.id);
  }
  handlers_.onMessage(std::move(message));
}

void MembershipMessenger::watch(const MemberInfo& member) {
  const MemberId id = member.id;
  if (watches_.contains(id)) return;
  const auto onConfirmed = [this, id](std::string_view) {
    confirmed_.insert(id);
    newcomers_.erase(id);
    handlers_.onReached(id);
  };
  const auto onLoss = [this, id, label = member.label,
                       address = joinHostPort(member.ip, member.port)](net::LossReason reason,
                                                                       const std::string& why) {
    if (newcomers_.erase(id) > 0 && !why.empty()) {
      logOnce("newcomer " + address,
              concat("world ", quote(localMember_.world()), ": a newcomer cannot be reached at ",
                     address, " (", why, "); ", net::kUnreachableRemedy, " [it is ", quote(label),
                     "]"));
    }
    watches_.erase(id);
    confirmed_.erase(id);
    handlers_.onLost(id, reason);
  };
  try {
    const net::Hello hello = localMember_.hello(net::Purpose::kWatch, id, net::kAnyEpoch);
    watches_[id] = localMember_.plane().heartbeatMonitor.watch(
        member, localMember_.key(), {hello, localMember_.heartbeatTimeout(), onConfirmed, onLoss});
  } catch (const std::system_error& error) {
    // The failure is local, so the member is not reported as lost. The protocol retries.
    logLine(LogLevel::kWarning, concat("world ", quote(localMember_.world()), ": ", error.what()));
  }
}

void MembershipMessenger::send(const MemberInfo& member, const MembershipMessage& message) {
  watch(member);
  if (const auto found = watches_.find(member.id); found != watches_.end()) {
    found->second.send(message.encode());
  }
}

void MembershipMessenger::prune(const std::function<bool(MemberId)>& isNeeded) {
  std::erase_if(confirmed_, [&](MemberId id) { return !isNeeded(id) && watches_.erase(id) > 0; });
  std::erase_if(newcomers_, [this](MemberId id) { return !watches_.contains(id); });
}

}  // namespace multiworld::control
