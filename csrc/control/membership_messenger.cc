#include "control/membership_messenger.h"

#include <system_error>

#include "base/log.h"
#include "net/control_connection.h"

namespace multiworld::control {

Post::Post(Seat& seat, Handlers handlers) : seat_(seat), handlers_(std::move(handlers)) {
  published_ = seat_.plane().beacon.publish(
      {seat_.card().id, net::kSeatItself}, [](MemberId) { return std::string(); },
      [this](std::string_view mail) { handlers_.onLetter(Letter::decode(mail)); });
}

void Post::watch(const Card& member) {
  const MemberId id = member.id;
  if (watches_.contains(id)) return;
  try {
    watches_.emplace(id, seat_.plane().lookout.watch(member, seat_.key(),
                                                     {seat_.hello(net::Purpose::kWatch, id, net::kSeatItself),
                                                      seat_.heartbeatTimeout(),
                                                      [this, id](std::string_view) {
                                                        confirmed_.insert(id);
                                                        handlers_.onReached(id);
                                                      },
                                                      [this, id](net::Loss loss, const std::string&) {
                                                        watches_.erase(id);
                                                        confirmed_.erase(id);
                                                        handlers_.onLost(id, loss);
                                                      }}));
  } catch (const std::system_error& error) {
    // That is no fault of the member's, so it is not reported as lost. Letters are sent again.
    logLine(LogLevel::kWarning, concat("world ", quote(seat_.world()), ": ", error.what()));
  }
}

void Post::send(const Card& member, const Letter& letter) {
  watch(member);
  if (const auto found = watches_.find(member.id); found != watches_.end()) {
    found->second.send(letter.encode());
  }
}

void Post::prune(const std::function<bool(MemberId)>& isNeeded) {
  std::erase_if(confirmed_, [&](MemberId id) { return !isNeeded(id) && watches_.erase(id) > 0; });
}

}  // namespace multiworld::control
