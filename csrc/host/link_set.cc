#include "host/link_set.h"

#include "io/socket.h"
#include "transport/loop_link.h"
#include "transport/shm/shm_link.h"
#include "transport/tcp/tcp_link.h"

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
  std::vector<int> correspondents;
  for (auto& [peer, lane, socket, memory, dialed] : ends) {
    const uint64_t key = keyOf(peer, lane);
    constexpr uint32_t kIncoming = EPOLLIN | EPOLLRDHUP | EPOLLET;
    if (!socket) {
      links_[key] = std::make_unique<transport::ClosedLink>();
    } else if (memory) {
      poller()->watch(socket.get(), kIncoming, key);
      links_[key] =
          std::make_unique<transport::ShmLink>(peer, std::move(socket), std::move(memory), dialed);
    } else {
      poller()->watch(socket.get(), kIncoming | EPOLLOUT, key);
      links_[key] = std::make_unique<transport::TcpLink>(std::move(socket));
      hasTcp_ = true;
    }
    if (lane == Lane::kMessages) correspondents.push_back(peer);
  }
  return correspondents;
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

void LinkSet::harvest() {
  Poller::Events buffer;
  if (poller_) dispatch(poller_->wait(buffer, 0));
}

void LinkSet::probeDeparted() {
  if (!hasTcp_) return;
  for (const auto& [key, link] : links_) {
    if (link && link->kind() == "tcp" && session_.status().hasLeft(peerOf(key))) {
      giveUpIfSilent(link->socket(), session_.heartbeatTimeout());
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
    if (link && link->kind() == "tcp") sockets.push_back(std::move(link->socket()));
  }
  const std::lock_guard lock(mutex_);
  closed_ = true;
  delivered_.clear();
  if (poller_) std::exchange(poller_, nullptr)->wake();
  return sockets;
}

}  // namespace multiworld::host
