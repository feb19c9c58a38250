#include "net/heartbeat_sender.h"

#include <algorithm>

#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::net {

void Beacon::adopt(Connection connection, const Key& key) {
  const uint64_t id = nextLine_++;
  Line& line = lines_[id];
  line.key = key;
  line.connection = std::move(connection);
  line.connection.setHandlers({[this, id](std::string_view frame) { onFrame(id, frame); },
                               [this, id](int) { dropLine(id); }, kLineFrameLimit});
}

Subscription Beacon::enrol(MemberId member, const Key& key) {
  members_[member].key = key;
  return Subscription([this, member] {
    members_.erase(member);
    for (auto topic = topics_.lower_bound({member, 0});
         topic != topics_.end() && topic->first.first == member;) {
      close((topic++)->first);
    }
  });
}

Subscription Beacon::publish(Subject subject, Greeter greeter, Mailbox mailbox) {
  if (subject.second != kSeatItself) members_.at(subject.first).nextEpoch = subject.second + 1;
  Topic& topic = topics_[subject];
  topic.greeter = std::move(greeter);
  topic.mailbox = std::move(mailbox);
  for (const auto& [id, watcher] : topic.watchers) sendNews(id, topic.greeter(watcher));
  return Subscription([this, subject] { close(subject); });
}

void Beacon::tell(Subject subject, std::string_view news) {
  for (const auto& [id, watcher] : topics_.at(subject).watchers) sendNews(id, news);
}

void Beacon::onFrame(uint64_t lineId, std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<LineFrame>();
  const WatchId id(lineId, in.get<uint64_t>());
  if (type == LineFrame::kWatch) return addWatch(id, in);
  if (type == LineFrame::kUnwatch) return removeWatch(id);
  if (type != LineFrame::kMail) throw ProtocolError("a stray frame");
  const auto& watches = lines_.at(lineId).watches;
  if (const auto watch = watches.find(id.second); watch != watches.end()) {
    if (const Mailbox& mailbox = topics_.at(watch->second).mailbox) mailbox(in.get<std::string>());
  }
}

void Beacon::addWatch(WatchId id, Reader& in) {
  Line& line = lines_.at(id.first);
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
    return line.connection.send(encode(LineFrame::kGone, id.second));
  }
  line.watches.emplace(id.second, subject);
  Topic& topic = topics_[subject];
  topic.watchers.emplace(id, watcher);
  if (topic.greeter) sendNews(id, topic.greeter(watcher));
}

void Beacon::removeWatch(WatchId id) {
  const auto watch = lines_.at(id.first).watches.extract(id.second);
  if (!watch) return;
  Topic& topic = topics_.at(watch.mapped());
  topic.watchers.erase(id);
  if (topic.watchers.empty() && !topic.greeter) topics_.erase(watch.mapped());
}

void Beacon::dropLine(uint64_t lineId) {
  const auto& watches = lines_.at(lineId).watches;
  while (!watches.empty()) removeWatch({lineId, watches.begin()->first});
  lines_.erase(lineId);
}

void Beacon::beat(Line& line) {
  if (!line.connection.backedUp()) line.connection.send(encode(LineFrame::kBeat));
  line.timer = loop_.after(line.interval, [this, &line] { beat(line); });
}

void Beacon::sendNews(WatchId id, std::string_view news) {
  lines_.at(id.first).connection.send(encode(LineFrame::kNews, id.second, news));
}

void Beacon::close(Subject subject) {
  const auto topic = topics_.extract(subject);
  if (!topic) return;
  for (const auto& [id, watcher] : topic.mapped().watchers) {
    Line& line = lines_.at(id.first);
    line.watches.erase(id.second);
    line.connection.send(encode(LineFrame::kGone, id.second));
  }
}

}  // namespace multiworld::net
