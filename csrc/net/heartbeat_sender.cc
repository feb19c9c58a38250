#include "net/heartbeat_sender.h"

#include <algorithm>

#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::net {

void HeartbeatSender::adopt(Connection connection, const Key& key) {
  const uint64_t id = nextClientId_++;
  Client& client = clients_[id];
  client.key = key;
  client.connection = std::move(connection);
  client.connection.setHandlers({[this, id](std::string_view frame) { onFrame(id, frame); },
                                 [this, id](int) { dropClient(id); }, kControlFrameLimit});
}

Subscription HeartbeatSender::add(MemberId member, const Key& key) {
  members_[member].key = key;
  return Subscription([this, member] {
    members_.erase(member);
    for (auto topic = topics_.lower_bound({member, 0});
         topic != topics_.end() && topic->first.first == member;) {
      close((topic++)->first);
    }
  });
}

Subscription HeartbeatSender::publish(Subject subject, WatchHandler onWatch,
                                      MessageHandler onMessage) {
  if (subject.second != kAnyEpoch) members_.at(subject.first).nextEpoch = subject.second + 1;
  Topic& topic = topics_[subject];
  topic.onWatch = std::move(onWatch);
  topic.onMessage = std::move(onMessage);
  for (const auto& [id, watcher] : topic.watchers) sendGossip(id, topic.onWatch(watcher));
  return Subscription([this, subject] { close(subject); });
}

bool HeartbeatSender::isWatched(Subject subject) const {
  const auto topic = topics_.find(subject);
  return topic != topics_.end() && !topic->second.watchers.empty();
}

void HeartbeatSender::broadcast(Subject subject, std::string_view update) {
  for (const auto& [id, watcher] : topics_.at(subject).watchers) sendGossip(id, update);
}

void HeartbeatSender::onFrame(uint64_t clientId, std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<ControlFrame>();
  const WatchId id(clientId, in.get<uint64_t>());
  if (type == ControlFrame::kWatch) return addWatch(id, in);
  if (type == ControlFrame::kUnwatch) return removeWatch(id);
  if (type != ControlFrame::kMembership) throw ProtocolError("an unexpected frame");
  const auto& watches = clients_.at(clientId).watches;
  const auto watch = watches.find(id.second);
  if (watch == watches.end()) return;
  const MessageHandler& onMessage = topics_.at(watch->second).onMessage;
  if (onMessage) onMessage(in.get<std::string>());
}

void HeartbeatSender::addWatch(WatchId id, Reader& in) {
  Client& client = clients_.at(id.first);
  Subject subject;
  MemberId watcher = 0;
  Duration::rep interval = 0;
  in.into(subject.first, subject.second, watcher, interval);
  if (client.watches.contains(id.second)) throw ProtocolError("a watch id is in use");
  if (Duration(interval) < client.interval) {
    client.interval = std::max<Duration>(Duration(interval), 1ms);
    sendHeartbeat(client);
  }

  // A client may watch only the members whose key it has proved.
  const auto member = members_.find(subject.first);
  const bool known = member != members_.end() && sameDigest(member->second.key, client.key);
  if (!known || (subject.second < member->second.nextEpoch && !topics_.contains(subject))) {
    return client.connection.send(encode(ControlFrame::kGone, id.second));
  }
  client.watches.emplace(id.second, subject);
  Topic& topic = topics_[subject];
  topic.watchers.emplace(id, watcher);
  if (topic.onWatch) sendGossip(id, topic.onWatch(watcher));
}

void HeartbeatSender::removeWatch(WatchId id) {
  const auto watch = clients_.at(id.first).watches.extract(id.second);
  if (!watch) return;
  Topic& topic = topics_.at(watch.mapped());
  topic.watchers.erase(id);
  if (topic.watchers.empty() && !topic.onWatch) topics_.erase(watch.mapped());
}

void HeartbeatSender::dropClient(uint64_t clientId) {
  const auto& watches = clients_.at(clientId).watches;
  while (!watches.empty()) removeWatch({clientId, watches.begin()->first});
  clients_.erase(clientId);
}

void HeartbeatSender::sendHeartbeat(Client& client) {
  if (!client.connection.hasBacklog()) client.connection.send(encode(ControlFrame::kHeartbeat));
  client.timer = loop_.after(client.interval, [this, &client] { sendHeartbeat(client); });
}

void HeartbeatSender::sendGossip(WatchId id, std::string_view update) {
  clients_.at(id.first).connection.send(encode(ControlFrame::kGossip, id.second, update));
}

void HeartbeatSender::close(Subject subject) {
  const auto topic = topics_.extract(subject);
  if (!topic) return;
  for (const auto& [id, watcher] : topic.mapped().watchers) {
    Client& client = clients_.at(id.first);
    client.watches.erase(id.second);
    client.connection.send(encode(ControlFrame::kGone, id.second));
  }
}

}  // namespace multiworld::net
