#include "net/heartbeat_sender.h"

#include <algorithm>

#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::net {

void HeartbeatSender::adopt(Connection connection, const Key& key) {
  const uint64_t id = nextLine_++;
  ControlConnection& line = lines_[id];
  line.key = key;
  line.connection = std::move(connection);
  line.connection.setHandlers({[this, id](std::string_view frame) { onFrame(id, frame); },
                               [this, id](int) { dropLine(id); }, kControlFrameLimit});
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

Subscription HeartbeatSender::publish(Subject subject, Greeter greeter, MessageHandler onMessage) {
  if (subject.second != kAnyEpoch) members_.at(subject.first).nextEpoch = subject.second + 1;
  Topic& topic = topics_[subject];
  topic.greeter = std::move(greeter);
  topic.onMessage = std::move(onMessage);
  for (const auto& [id, watcher] : topic.watchers) sendNews(id, topic.greeter(watcher));
  return Subscription([this, subject] { close(subject); });
}

void HeartbeatSender::tell(Subject subject, std::string_view update) {
  for (const auto& [id, watcher] : topics_.at(subject).watchers) sendNews(id, update);
}

void HeartbeatSender::onFrame(uint64_t lineId, std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<ControlFrame>();
  const WatchId id(lineId, in.get<uint64_t>());
  if (type == ControlFrame::kWatch) return addWatch(id, in);
  if (type == ControlFrame::kUnwatch) return removeWatch(id);
  if (type != ControlFrame::kMembership) throw ProtocolError("a stray frame");
  const auto& watches = lines_.at(lineId).watches;
  if (const auto watch = watches.find(id.second); watch != watches.end()) {
    if (const MessageHandler& onMessage = topics_.at(watch->second).onMessage)
      onMessage(in.get<std::string>());
  }
}

void HeartbeatSender::addWatch(WatchId id, Reader& in) {
  ControlConnection& line = lines_.at(id.first);
  Subject subject;
  MemberId watcher = 0;
  Duration::rep interval = 0;
  in.into(subject.first, subject.second, watcher, interval);
  if (line.watches.contains(id.second)) throw ProtocolError("a watch id is in use");
  if (Duration(interval) < line.interval) {
    line.interval = std::max<Duration>(Duration(interval), 1ms);
    beat(line);
  }

  const auto member = members_.find(subject.first);
  const bool known = member != members_.end() && sameDigest(member->second.key, line.key);
  if (!known || (subject.second < member->second.nextEpoch && !topics_.contains(subject))) {
    return line.connection.send(encode(ControlFrame::kGone, id.second));
  }
  line.watches.emplace(id.second, subject);
  Topic& topic = topics_[subject];
  topic.watchers.emplace(id, watcher);
  if (topic.greeter) sendNews(id, topic.greeter(watcher));
}

void HeartbeatSender::removeWatch(WatchId id) {
  const auto watch = lines_.at(id.first).watches.extract(id.second);
  if (!watch) return;
  Topic& topic = topics_.at(watch.mapped());
  topic.watchers.erase(id);
  if (topic.watchers.empty() && !topic.greeter) topics_.erase(watch.mapped());
}

void HeartbeatSender::dropLine(uint64_t lineId) {
  const auto& watches = lines_.at(lineId).watches;
  while (!watches.empty()) removeWatch({lineId, watches.begin()->first});
  lines_.erase(lineId);
}

void HeartbeatSender::beat(ControlConnection& line) {
  if (!line.connection.backedUp()) line.connection.send(encode(ControlFrame::kHeartbeat));
  line.timer = loop_.after(line.interval, [this, &line] { beat(line); });
}

void HeartbeatSender::sendNews(WatchId id, std::string_view update) {
  lines_.at(id.first).connection.send(encode(ControlFrame::kGossip, id.second, update));
}

void HeartbeatSender::close(Subject subject) {
  const auto topic = topics_.extract(subject);
  if (!topic) return;
  for (const auto& [id, watcher] : topic.mapped().watchers) {
    ControlConnection& line = lines_.at(id.first);
    line.watches.erase(id.second);
    line.connection.send(encode(ControlFrame::kGone, id.second));
  }
}

}  // namespace multiworld::net
