#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "control/local_member.h"
#include "membership/message.h"

namespace multiworld::control {

// Carries a seat's letters, over the lines that heartbeats use. To write to a member is to watch
// its seat, so the sender learns if it is lost. Guarded by the loop's lock.
class Post {
 public:
  // The loop calls them.
  struct Handlers {
    std::function<void(Letter)> onLetter;
    std::function<void(MemberId)> onReached;
    std::function<void(MemberId, net::Loss)> onLost;
  };

  Post(Seat& seat, Handlers handlers);
  Post(Post&&) = delete;

  void watch(const Card& member);
  void send(const Card& member, const Letter& letter);

  // Ends the watches that `isNeeded` rejects. Those that are not confirmed yet stay, since their
  // letters may not have left.
  void prune(const std::function<bool(MemberId)>& isNeeded);

 private:
  Seat& seat_;
  const Handlers handlers_;
  Subscription published_;
  std::unordered_map<MemberId, net::Lookout::Handle> watches_;
  std::unordered_set<MemberId> confirmed_;
};

}  // namespace multiworld::control
