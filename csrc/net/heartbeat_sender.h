#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "io/connection.h"
#include "net/handshake.h"

namespace multiworld::net {

// The watched end of all of this process's lines (control_connection.h): it sends heartbeats, and
// each member's news to those who watch it. Guarded by the loop's lock.
class HeartbeatSender {
 public:
  // A member, and one of its epochs.
  using Subject = std::pair<MemberId, uint64_t>;

  // Told of each new watcher; returns all the news so far.
  using Greeter = std::function<std::string(MemberId watcher)>;

  // Takes what a watcher has sent. Throws ProtocolError to end the line.
  using MessageHandler = std::function<void(std::string_view mail)>;

  explicit HeartbeatSender(EventLoop& loop) : loop_(loop) {}

  // Takes over a line whose dialer has proved that it holds `key`.
  void adopt(Connection connection, const Key& key);

  // Makes a member known. Watchers who come before it has started their epoch wait for publish().
  Subscription add(MemberId member, const Key& key);

  // Starts to answer for an epoch of an enrolled member.
  Subscription publish(Subject subject, Greeter greeter, MessageHandler onMessage = {});

  void tell(Subject subject, std::string_view update);

 private:
  using WatchId = std::pair<uint64_t, uint64_t>;  // The line, and the id that its dialer chose.

  struct Member {
    Key key;
    uint64_t nextEpoch = 0;
  };

  struct Topic {
    Greeter greeter;  // Empty until published.
    MessageHandler onMessage;
    std::map<WatchId, MemberId> watchers;  // With who they are.
  };

  struct ControlConnection {
    Connection connection;
    Key key{};
    Duration interval = kForever;
    Subscription timer;
    std::unordered_map<uint64_t, Subject> watches;
  };

  void onFrame(uint64_t lineId, std::string_view frame);
  void addWatch(WatchId id, Reader& in);
  void removeWatch(WatchId id);
  void dropLine(uint64_t lineId);
  void beat(ControlConnection& line);
  void sendNews(WatchId id, std::string_view update);
  void close(Subject subject);

  EventLoop& loop_;
  std::unordered_map<MemberId, Member> members_;
  std::map<Subject, Topic> topics_;
  std::unordered_map<uint64_t, ControlConnection> lines_;
  uint64_t nextLine_ = 0;
};

}  // namespace multiworld::net
