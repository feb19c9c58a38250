#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "control/local_member.h"
#include "io/shared_memory.h"
#include "net/dialer.h"

namespace multiworld::control {

// Two members have one link per lane, so that neither kind of traffic can hold up the other.
enum class Lane : uint8_t { kCollectives, kMessages, kCount };

// What a data link is built from. With no socket, the link could not be opened and never will be.
struct LinkEnd {
  int peer = 0;
  Lane lane{};
  Fd socket{};
  SharedMemory memory{};  // Empty for TCP.
  bool dialed = false;    // True at exactly one of the two ends.
};

// Opens the data links of one epoch, each on first use. Guarded by the loop's lock.
//
// Either end may dial. If both do, the lower rank's dial wins. Shared memory is tried first with a
// peer on the same host; whatever goes wrong with it, TCP is next.
class LinkConnector {
 public:
  struct Handlers {
    // Called once for each link that was asked for or that a peer opened.
    std::function<void(LinkEnd)> onLink;
    // This process lacks what a link needs.
    std::function<void(const std::string& why)> onError;
    // A peer could not be dialed. It may simply have left.
    std::function<void(int peer, const std::string& why)> onUnreachable;
  };

  LinkConnector(LocalMember& localMember, const View& view, int rank, Handlers handlers);

  void open(int peer, Lane lane);

  // `peer` has left, so it will not dial any more.
  void departed(int peer);

 private:
  using Id = std::pair<int, Lane>;
  enum class Stage : uint8_t { kNone, kDialing, kYielded, kDialed, kSettled };

  struct Slot {
    Stage stage = Stage::kNone;
    bool departed = false;
    std::unique_ptr<net::Dialer> dial;
    SharedMemory memory;
    Subscription deadline;
  };

  void dial(Id id, bool shared);
  void onDialed(Id id, net::Dialer::Result result);
  void onIncoming(net::IncomingConnection incoming);
  void onSlow(Id id);
  void giveUp(Id id, const std::string& why);
  void settle(LinkEnd end);

  LocalMember& localMember_;
  const View& view_;
  const int rank_;
  const Handlers handlers_;
  std::map<Id, Slot> slots_;
  Subscription incoming_;
};

}  // namespace multiworld::control
