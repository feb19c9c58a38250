#include "control/membership_messenger.h"

#include <system_error>

#include "base/log.h"
#include "net/control_connection.h"

namespace multiworld::control {

MembershipMessenger::MembershipMessenger(LocalMember& localMember, Handlers handlers)
    : localMember_(localMember), handlers_(std::move(handlers)) {
  published_ = localMember_.plane().heartbeatSender.publish(
      {localMember_.info().id, net::kAnyEpoch}, [](MemberId) { return std::string(); },
      [this](std::string_view bytes) { handlers_.onMessage(MembershipMessage::decode(bytes)); });
}

void MembershipMessenger::watch(const MemberInfo& member) {
  const MemberId id = member.id;
  if (watches_.contains(id)) return;
  const auto onConfirmed = [this, id](std::string_view) {
    confirmed_.insert(id);
    handlers_.onReached(id);
  };
  const auto onLoss = [this, id](net::LossReason reason, const std::string&) {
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
}

}  // namespace multiworld::control
