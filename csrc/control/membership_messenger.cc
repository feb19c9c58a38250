#include "control/membership_messenger.h"

#include <system_error>

#include "base/log.h"
#include "net/control_connection.h"

namespace multiworld::control {

MembershipMessenger::MembershipMessenger(LocalMember& localMember, Handlers handlers)
    : localMember_(localMember), handlers_(std::move(handlers)) {
  published_ = localMember_.plane().heartbeatSender.publish(
      {localMember_.info().id, net::kAnyEpoch}, [](MemberId) { return std::string(); },
      [this](std::string_view mail) { handlers_.onMessage(MembershipMessage::decode(mail)); });
}

void MembershipMessenger::watch(const MemberInfo& member) {
  const MemberId id = member.id;
  if (watches_.contains(id)) return;
  try {
    watches_.emplace(id, localMember_.plane().heartbeatMonitor.watch(
                             member, localMember_.key(),
                             {localMember_.hello(net::Purpose::kWatch, id, net::kAnyEpoch),
                              localMember_.heartbeatTimeout(),
                              [this, id](std::string_view) {
                                confirmed_.insert(id);
                                handlers_.onReached(id);
                              },
                              [this, id](net::LossReason loss, const std::string&) {
                                watches_.erase(id);
                                confirmed_.erase(id);
                                handlers_.onLost(id, loss);
                              }}));
  } catch (const std::system_error& error) {
    // That is no fault of the member's, so it is not reported as lost. Letters are sent again.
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
