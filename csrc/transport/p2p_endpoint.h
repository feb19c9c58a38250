#pragma once

#include <map>
#include <vector>

#include "transport/matcher.h"
#include "transport/recv_queue.h"
#include "transport/send_queue.h"

namespace multiworld::transport {

// One member's point-to-point traffic with all its peers. The endpoint finishes only the messages
// that succeed or are cancelled. If a method throws, the owner must destroy the endpoint and fail
// the other messages. Only one thread may use it at a time.
class P2pEndpoint {
 public:
  explicit P2pEndpoint(int rank) : rank_(rank) {}

  // Messages for a peer are queued until its link is attached. The link must outlive the endpoint.
  void attach(int peer, Link& link) { channel(peer).link = &link; }

  void post(const MessagePtr& message);

  // Cancels a receive that no message has matched yet. Returns false for anything else.
  bool cancel(Message& receive);

  // Reads and writes a bounded amount on every link. Returns whether anything moved.
  bool advance();

  // Calls Link::requestWakeup() for every event that would let advance() make progress.
  void requestWakeup();

  // The peers whose links have ended while a message still needs them.
  std::vector<int> disconnectedPeers() const;

  // Whether a receive from any source is waiting.
  bool awaitsAnySource() const { return matcher_.awaits(kAnySource); }

  // The source of each unexpected message with `tag`.
  std::vector<int> sourcesOf(int tag) const { return matcher_.sourcesOf(tag); }

 private:
  struct Channel {
    Channel(int rank, int peer, Matcher& matcher)
        : sendQueue(peer), recvQueue(rank, peer, matcher, sendQueue) {}

    Link* link = nullptr;
    SendQueue sendQueue;
    RecvQueue recvQueue;
  };

  Channel& channel(int peer) {
    return channels_.try_emplace(peer, rank_, peer, matcher_).first->second;
  }

  const int rank_;
  Matcher matcher_;
  std::map<int, Channel> channels_;
};

}  // namespace multiworld::transport
