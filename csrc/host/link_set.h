#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "control/session.h"
#include "io/poller.h"
#include "transport/link.h"

namespace multiworld::host {

using control::Lane;
using transport::Link;

struct Traffic {
  uint64_t bytesSent = 0;
  uint64_t bytesReceived = 0;
  std::map<int, std::string> transports;  // Link::kind() by peer, for the links that were opened.
};

// The links of one epoch, and the poller that watches them. Both are made on first use, so an idle
// world holds no descriptor. Guarded by the engine's lock, except where noted.
class LinkSet {
 public:
  explicit LinkSet(control::Session& session) : session_(session) {}

  // Returns null until the link is open. The first call asks the control thread to open it.
  Link* find(int peer, Lane lane);

  // Calls Link::setCorked() on the link for messages to `peer`, if that is open.
  void setCorked(int peer, bool corked);

  // Queues a connection for takeDelivered(). The control thread calls it without the engine's lock.
  void deliver(control::LinkEnd end);

  // Wakes the thread that sleeps on the poller. Needs no lock.
  void wake();

  // Builds links from the delivered connections. Returns the peers whose kMessages link is new.
  std::vector<int> takeDelivered();

  // The pointer is shared because a waiter sleeps on the poller without the engine's lock.
  const std::shared_ptr<Poller>& poller();
  bool hasPoller() const { return poller_ != nullptr; }

  // Passes the poller's events to their links.
  void dispatch(std::span<const epoll_event> events);

  // Dispatches the events that are ready now, without blocking.
  void pollEvents();

  // Whether Link::needsPolling() holds for any link.
  bool needsPolling() const { return needsPolling_; }

  // Calls Link::onPeerLeft() on the links to members that have left.
  void notifyPeersLeft();

  // Throws a Fault if the network has dropped a link. Call it again at nextCheck().
  void checkAlive(Time now);
  Time nextCheck() const { return nextCheck_; }

  Traffic traffic() const;

  // Destroys the links and ignores later deliveries. Returns the sockets that may hold unsent data.
  std::vector<Fd> close();

 private:
  static uint64_t keyOf(int peer, Lane lane) { return 2ULL * peer + static_cast<uint64_t>(lane); }
  static int peerOf(uint64_t key) { return static_cast<int>(key / 2); }

  Duration deadLinkTimeout() const;
  void scheduleCheck(Time now);

  control::Session& session_;
  std::unordered_map<uint64_t, std::unique_ptr<Link>> links_;  // Null while opening.
  bool needsPolling_ = false;
  Time nextCheck_ = kNever;
  Traffic closedTraffic_;

  std::mutex mutex_;  // Guards delivered_, closed_, and changes to poller_.
  std::vector<control::LinkEnd> delivered_;
  bool closed_ = false;
  std::shared_ptr<Poller> poller_;
};

}  // namespace multiworld::host
