#include "host/link_set.h"

#include "transport/loop_link.h"

namespace multiworld::host {

Link* LinkSet::find(int peer, Lane lane) {
  const auto [entry, isNew] = links_.try_emplace(keyOf(peer, lane));
  if (isNew && peer == session_.rank()) {
    entry->second = std::make_unique<transport::LoopLink>();
  } else if (isNew) {
    session_.openLink(peer, lane);
  }
  return entry->second.get();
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
