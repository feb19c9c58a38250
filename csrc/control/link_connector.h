#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "control/local_member.h"
#include "net/dialer.h"
#include "transport/transport.h"

namespace multiworld::control {

// Two members have one link per lane, so that neither kind of traffic can block the other.
enum class Lane : uint8_t { kCollectives, kMessages, kCount };

// This member's end of a link. An empty socket means that the link failed to open, which is final.
struct LinkEnd {
  int peer = 0;
  Lane lane{};
  Fd socket{};
  transport::LinkFactory makeLink{};
};

// Opens the links of one epoch, each on first use, trying the transports in order. Either end may
// dial; if both do, the lower rank's connection is kept. Guarded by the loop's lock.
class LinkConnector {
 public:
  struct Handlers {
    // Called once for each link that open() requested or that a peer opened.
    std::function<void(LinkEnd)> onLink;
    // This process lacks a resource that a link needs, such as a descriptor.
    std::function<void(const std::string& why)> onError;
    // No transport could connect to the peer, which may simply have left.
    std::function<void(int peer, const std::string& why)> onUnreachable;
  };

  LinkConnector(LocalMember& localMember, const View& view, int rank, Handlers handlers,
                transport::Transports transports = transport::registry());

  void open(int peer, Lane lane);

  // Reports that `peer` has left, so no connection from it is worth waiting for.
  void departed(int peer);

 private:
  using Id = std::pair<int, Lane>;

  enum class State : uint8_t {
    kIdle,
    kDialing,
    kAwaitingPeer,  // Both ends dialed, and the peer's connection is the one to keep.
    kDialed,        // Open, over this member's connection.
    kDone,          // Open, over the peer's connection; or failed.
  };

  struct Slot {
    State state = State::kIdle;
    bool departed = false;
    size_t nextTransport = 0;
    std::unique_ptr<net::Dialer> dialer{};
    transport::LinkFactory makeLink{};  // From the offer that is being dialed.
    Subscription deadline{};
  };

  void dialNext(Id id, const std::string& lastError);
  void onDialed(Id id, net::Dialer::Result result);
  void onIncoming(net::IncomingConnection incoming);
  void onSlow(Id id);
  void giveUp(Id id, const std::string& why);
  void finish(LinkEnd end, State state = State::kDone);

  LocalMember& localMember_;
  const View& view_;
  const int rank_;
  const Handlers handlers_;
  const transport::Transports transports_;
  std::map<Id, Slot> slots_;
  Subscription incoming_;
};

}  // namespace multiworld::control
