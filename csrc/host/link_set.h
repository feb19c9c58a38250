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
  std::map<int, std::string> transports;  // By peer, for the links that were opened.
};

// The data links of one epoch, and the poller that watches them. Both are made on first use, so an
// idle world holds no descriptor. Guarded by the engine's lock, except where noted.
class LinkSet {
 public:
  explicit LinkSet(control::Session& session) : session_(session) {}

  // Null until the link is open. The first call asks for it.
  Link* find(int peer, Lane lane);

  // For the control thread, without the engine's lock: a link to take in, and a call to a sleeper.
  void deliver(control::LinkEnd end);
  void wake();

  // Takes in the delivered links, and returns the peers whose kMessages link is new.
  std::vector<int> takeDelivered();

  // Shared, since a waiter sleeps on it without the lock.
  const std::shared_ptr<Poller>& poller();
  bool hasPoller() const { return poller_ != nullptr; }

  // Hands the links their events. Only TCP links need that in order to move data.
  void dispatch(std::span<const epoll_event> events);
  void harvest();
  bool hasTcp() const { return hasTcp_; }

  // No heartbeat covers a member that has left, so if its host vanishes, only the kernel can end
  // the TCP links that still wait for its data.
  void probeDeparted();

  Traffic traffic() const;

  // Closes everything, and takes no more. Returns the sockets of the TCP links.
  std::vector<Fd> close();

 private:
  static uint64_t keyOf(int peer, Lane lane) { return 2ULL * peer + static_cast<uint64_t>(lane); }
  static int peerOf(uint64_t key) { return static_cast<int>(key / 2); }

  control::Session& session_;
  std::unordered_map<uint64_t, std::unique_ptr<Link>> links_;  // Null while opening.
  bool hasTcp_ = false;
  Traffic closedTraffic_;

  std::mutex mutex_;  // Guards the next two, and changes to poller_.
  std::vector<control::LinkEnd> delivered_;
  bool closed_ = false;
  std::shared_ptr<Poller> poller_;
};

}  // namespace multiworld::host
