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

// The watched side of this process's control connections (control_connection.h). It sends
// heartbeats, and sends each local member's gossip to its watchers. Guarded by the loop's lock.
class HeartbeatSender {
 public:
  // What a watch monitors: a member, and one of its epochs or kAnyEpoch.
  using Subject = std::pair<MemberId, uint64_t>;

  // Called for each new watcher. Returns the snapshot to send to it.
  using WatchHandler = std::function<std::string(MemberId watcher)>;

  // Handles a message from a watcher. It may throw ProtocolError to close the connection.
  using MessageHandler = std::function<void(std::string_view message)>;

  explicit HeartbeatSender(EventLoop& loop) : loop_(loop) {}

  // Takes over a connection whose dialer has proved that it holds `key`.
  void adopt(Connection connection, const Key& key);

  // Registers a local member. A watch of an epoch that it has yet to start waits for publish().
  Subscription add(MemberId member, const Key& key);

  // Confirms the watches of `subject`, whose member must be registered. When the subscription ends,
  // the watchers get kGone.
  Subscription publish(Subject subject, WatchHandler onWatch, MessageHandler onMessage = {});

  bool isWatched(Subject subject) const;

  // Sends gossip to the watchers of a published subject.
  void broadcast(Subject subject, std::string_view update);

 private:
  using WatchId = std::pair<uint64_t, uint64_t>;  // The client's id, and its own id for the watch.

  struct Member {
    Key key;
    uint64_t nextEpoch = 0;  // An earlier epoch that has no topic is over.
  };

  struct Topic {
    WatchHandler onWatch;  // Empty until published.
    MessageHandler onMessage;
    std::map<WatchId, MemberId> watchers;  // The member behind each watch.
  };

  struct Client {
    Connection connection;
    Key key{};
    Duration interval = kForever;  // The shortest that any of its watches has asked for.
    Subscription timer;
    std::unordered_map<uint64_t, Subject> watches;
  };

  void onFrame(uint64_t clientId, std::string_view frame);
  void addWatch(WatchId id, Reader& in);
  void removeWatch(WatchId id);
  void dropClient(uint64_t clientId);
  void sendHeartbeat(Client& client);
  void sendGossip(WatchId id, std::string_view update);
  void close(Subject subject);

  EventLoop& loop_;
  std::unordered_map<MemberId, Member> members_;
  std::map<Subject, Topic> topics_;
  std::unordered_map<uint64_t, Client> clients_;
  uint64_t nextClientId_ = 0;
};

}  // namespace multiworld::net
