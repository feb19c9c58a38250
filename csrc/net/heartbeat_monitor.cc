#include "net/heartbeat_monitor.h"

#include <system_error>

#include "membership/failure_detector.h"
#include "net/control_connection.h"
#include "net/dialer.h"

namespace multiworld::net {

// A watch's handler may drop the last reference to its connection. So each method that the loop
// calls holds a reference, `self`, until it returns.
class HeartbeatMonitor::ControlConnection : public std::enable_shared_from_this<ControlConnection> {
 public:
  ControlConnection(HeartbeatMonitor& monitor, Route route, const Hello& hello)
      : monitor_(monitor), route_(std::move(route)), detector_(Clock::now()) {
    dial(hello);
  }

  ~ControlConnection() { close(); }

  void add(uint64_t id, Watch watch) {
    // A peer that is already silent for too long fails the new watch at once.
    const Time now = Clock::now();
    if (detector_.addTimeout(watch.timeout, now) || detector_.isOverdue(now)) {
      timer_ = monitor_.loop_.after({}, [this] { check(); });
    }
    Watch& added = watches_.emplace(id, std::move(watch)).first->second;
    if (connection_) sendWatch(id, added);
  }

  void remove(uint64_t id) {
    if (watches_.erase(id) > 0 && connection_) connection_.send(encode(ControlFrame::kUnwatch, id));
  }

  void send(uint64_t id, std::string message) {
    const auto watch = watches_.find(id);
    if (watch == watches_.end()) return;
    if (!connection_) return watch->second.unsent.push_back(std::move(message));
    connection_.send(encode(ControlFrame::kMembership, id, message));
  }

 private:
  // The handshake names one member, but authenticates all the watches with the same key.
  void dial(const Hello& hello) {
    const auto& [process, ip, port, key] = route_;
    dialer_ = std::make_unique<Dialer>(
        monitor_.loop_, Address::parse(ip, port), hello, key,
        [this, dialed = hello.to](Dialer::Result result) { onDialed(dialed, std::move(result)); });
  }

  void onDialed(MemberId dialed, Dialer::Result result) {
    const auto self = shared_from_this();
    dialer_.reset();
    if (result.status == HandshakeStatus::kAccepted)
      return onConnected(std::move(result.connection));
    if (result.status != HandshakeStatus::kUnknown) {
      return end(result.nobodyListens ? LossReason::kClosed : LossReason::kUnreachable, result.why);
    }

    // The member named in the handshake is gone, but others may remain. Dial again for them.
    failWatches(LossReason::kGone, {},
                [dialed](const Watch& watch) { return watch.hello.to == dialed; });
    if (watches_.empty()) return close();
    try {
      dial(watches_.begin()->second.hello);
    } catch (const std::system_error& error) {
      end(LossReason::kUnreachable, error.what());
    }
  }

  void onConnected(Connection connection) {
    detector_.onHeartbeat(Clock::now());
    connection_ = std::move(connection);
    connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                             [this](int) { end(LossReason::kClosed, {}); }, kControlFrameLimit});
    for (auto& [id, watch] : watches_) sendWatch(id, watch);
  }

  void sendWatch(uint64_t id, Watch& watch) {
    connection_.send(encode(ControlFrame::kWatch, id, watch.hello.to, watch.hello.epoch,
                            watch.hello.from, detector_.interval().count()));
    for (std::string& message : std::exchange(watch.unsent, {})) send(id, std::move(message));
  }

  void onFrame(std::string_view frame) {
    const auto self = shared_from_this();
    detector_.onHeartbeat(Clock::now());
    Reader in(frame);
    const auto type = in.get<ControlFrame>();
    if (type == ControlFrame::kHeartbeat) return;
    const bool isGone = type == ControlFrame::kGone;
    if (!isGone && type != ControlFrame::kGossip) throw ProtocolError("an unexpected frame");

    const auto found = watches_.find(in.get<uint64_t>());
    if (found == watches_.end()) return;  // The frame was sent before our kUnwatch arrived.
    if (isGone) return watches_.extract(found).mapped().onLoss(LossReason::kGone, {});
    const auto onGossip = found->second.onGossip;  // A copy, since it may end its own watch.
    onGossip(in.get<std::string>());
  }

  void check() {
    const auto self = shared_from_this();
    const Duration silence = detector_.check(Clock::now());
    timer_ = monitor_.loop_.at(detector_.nextCheck(), [this] { check(); });
    if (silence < detector_.interval()) return;
    failWatches(LossReason::kSilent, dialer_ && dialer_->isUnanswered() ? "No answer" : "",
                [silence](const Watch& watch) { return silence >= watch.timeout; });
    if (watches_.empty()) close();
  }

  void end(LossReason reason, const std::string& why) {
    const auto self = shared_from_this();
    close();
    failWatches(reason, why, [](const Watch&) { return true; });
  }

  // Collects the ids first, because the handlers may add and remove watches.
  void failWatches(LossReason reason, const std::string& why, const auto& affected) {
    std::vector<uint64_t> ids;
    for (const auto& [id, watch] : watches_) {
      if (affected(watch)) ids.push_back(id);
    }
    for (const uint64_t id : ids) {
      const auto entry = watches_.extract(id);
      if (!entry) continue;
      if (connection_) connection_.send(encode(ControlFrame::kUnwatch, id));
      entry.mapped().onLoss(reason, why);
    }
  }

  // Closes the socket. The next watch on this route opens a new connection.
  void close() {
    if (std::exchange(closed_, true)) return;
    monitor_.connections_.erase(route_);
    dialer_.reset();
    connection_ = {};
    timer_ = {};
  }

  HeartbeatMonitor& monitor_;
  const Route route_;
  FailureDetector detector_;
  std::map<uint64_t, Watch> watches_;
  std::unique_ptr<Dialer> dialer_;
  Connection connection_;
  Subscription timer_;
  bool closed_ = false;
};

HeartbeatMonitor::Handle HeartbeatMonitor::watch(const MemberInfo& target, const Key& key,
                                                 Watch watch) {
  const Route route(target.process, target.ip, target.port, key);
  const auto found = connections_.find(route);
  const auto connection = found != connections_.end()
                              ? found->second.lock()
                              : std::make_shared<ControlConnection>(*this, route, watch.hello);
  connections_[route] = connection;
  const uint64_t id = nextWatch_++;
  connection->add(id, std::move(watch));
  return {Subscription([connection, id] { connection->remove(id); }),
          [connection, id](std::string message) { connection->send(id, std::move(message)); }};
}

}  // namespace multiworld::net
