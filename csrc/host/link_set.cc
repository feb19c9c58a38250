#include "host/link_set.h"

#include <algorithm>

#include "base/text.h"
#include "base/timing.h"
#include "transport/loop_link.h"
#include "transport/transport.h"

namespace multiworld::host {

Link* LinkSet::find(int peer, Lane lane) {
  const auto [entry, isNew] = links_.try_emplace(keyOf(peer, lane));
  if (isNew && peer == session_.rank()) {
    entry->second = std::make_unique<transport::LoopLink>();
  } else if (isNew) {
    for (const transport::Transport* each : transport::registry()) each->prepareToOffer();
    session_.openLink(peer, lane);
  }
  return entry->second.get();
}

void LinkSet::setCorked(int peer, bool corked) {
  const auto entry = links_.find(keyOf(peer, Lane::kMessages));
  if (entry != links_.end() && entry->second) entry->second->setCorked(corked);
}

void LinkSet::deliver(control::LinkEnd end) {
  const std::lock_guard lock(mutex_);
  if (!closed_) delivered_.push_back(std::move(end));
}

void LinkSet::wake() {
  const std::lock_guard lock(mutex_);
  if (poller_) poller_->wake();
}

std::vector<int> LinkSet::takeDelivered() {
  std::vector<control::LinkEnd> ends;
  {
    const std::lock_guard lock(mutex_);
    ends.swap(delivered_);
  }
  std::vector<int> peers;
  for (auto& [peer, lane, socket, makeLink] : ends) {
    const uint64_t key = keyOf(peer, lane);
    if (socket) {
      std::unique_ptr<Link> link = makeLink(std::move(socket));
      const uint32_t writable = link->needsPolling() ? uint32_t{EPOLLOUT} : 0;
      poller()->watch(link->socket().get(), EPOLLIN | EPOLLRDHUP | EPOLLET | writable, key);
      needsPolling_ |= link->needsPolling();
      if (link->keepAlive(deadLinkTimeout()) && nextCheck_ == kNever) scheduleCheck(Clock::now());
      links_[key] = std::move(link);
    } else {
      links_[key] = std::make_unique<transport::ClosedLink>();
    }
    if (lane == Lane::kMessages) peers.push_back(peer);
  }
  return peers;
}

const std::shared_ptr<Poller>& LinkSet::poller() {
  if (!poller_) {
    auto poller = std::make_shared<Poller>();
    const std::lock_guard lock(mutex_);
    poller_ = std::move(poller);
  }
  return poller_;
}

void LinkSet::dispatch(std::span<const epoll_event> events) {
  for (const epoll_event event : events) {
    const auto entry = links_.find(uint64_t{event.data.u64});
    if (entry != links_.end() && entry->second) entry->second->onEvents(event.events);
  }
}

void LinkSet::pollEvents() {
  Poller::Events buffer;
  if (poller_) dispatch(poller_->wait(buffer, 0));
}

void LinkSet::notifyPeersLeft() {
  for (const auto& [key, link] : links_) {
    if (link && session_.status().hasLeft(peerOf(key))) {
      link->onPeerLeft(session_.heartbeatTimeout());
    }
  }
}

// This is longer than heartbeats need, so a lost host is reported as silent and not as a dead link.
Duration LinkSet::deadLinkTimeout() const {
  return 2 *
         std::clamp<Duration>(session_.heartbeatTimeout(), kMinDeadLinkTimeout / 2, kForever / 2);
}

// Checks fall on multiples of their period, so one wake-up serves all the worlds of a process.
void LinkSet::scheduleCheck(Time now) {
  const Duration period = deadLinkTimeout() / kChecksPerLinkTimeout;
  nextCheck_ = later(now - now.time_since_epoch() % period, period);
}

// The failure names both ends, since either may find it and neither is at fault. A regroup then
// takes neither for lost, and gives them a new link.
void LinkSet::checkAlive(Time now) {
  scheduleCheck(now);
  for (const auto& [key, link] : links_) {
    const int peer = peerOf(key);
    if (!link || session_.status().hasLeft(peer) || link->checkAlive()) continue;
    const std::vector ends{std::min(session_.rank(), peer), std::max(session_.rank(), peer)};
    throw Fault({Cause::kExited, ends,
                 concat("the network dropped the data link between ", describeRanks(ends))});
  }
}

Traffic LinkSet::traffic() const {
  Traffic total = closedTraffic_;
  for (const auto& [key, link] : links_) {
    if (!link) continue;
    total.bytesSent += link->bytesWritten();
    total.bytesReceived += link->bytesRead();
    if (link->socket()) total.transports[peerOf(key)] = link->kind();
  }
  return total;
}

std::vector<Fd> LinkSet::close() {
  closedTraffic_ = traffic();
  nextCheck_ = kNever;
  std::vector<Fd> sockets;
  for (auto& [key, link] : std::exchange(links_, {})) {
    if (Fd socket = link ? link->releaseUnflushed() : Fd()) sockets.push_back(std::move(socket));
  }
  const std::lock_guard lock(mutex_);
  closed_ = true;
  delivered_.clear();
  if (poller_) std::exchange(poller_, nullptr)->wake();
  return sockets;
}

}  // namespace multiworld::host
