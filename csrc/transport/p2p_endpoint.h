#pragma once

#include <map>
#include <vector>

#include "transport/matcher.h"
#include "transport/recv_queue.h"
#include "transport/send_queue.h"

namespace multiworld::transport {

// One member's point-to-point traffic with all its peers. It finishes the messages that succeed.
// After it has thrown, destroy it and fail the rest. One thread uses it at a time.
class P2pEndpoint {
 public:
  explicit P2pEndpoint(int rank) : rank_(rank) {}

  // Messages for a peer wait until its link is here. The link must outlive the mailbox.
  void attach(int peer, Link& link) { route(peer).link = &link; }

  void post(const MessagePtr& message);

  // Cancels a receive that no message has matched yet. False for anything else.
  bool cancel(Message& receive);

  // Reads and writes a bounded amount on every link. Returns whether anything moved.
  bool advance();

  // Link::expect, for everything that advance() could do more with.
  void expect();

  // The peers whose links have ended while a message still needs them.
  std::vector<int> stranded() const;

  // Whether a receive from any source is waiting.
  bool awaitsAnyone() const { return matcher_.awaits(kAnySource); }

  std::vector<int> sourcesOf(int tag) const { return matcher_.sourcesOf(tag); }

 private:
  struct Route {
    Route(int rank, int peer, Matcher& matcher)
        : outbox(peer), inbox(rank, peer, matcher, outbox) {}

    Link* link = nullptr;
    SendQueue outbox;
    RecvQueue inbox;
  };

  Route& route(int peer) { return routes_.try_emplace(peer, rank_, peer, matcher_).first->second; }

  const int rank_;
  Matcher matcher_;
  std::map<int, Route> routes_;
};

}  // namespace multiworld::transport
