#include "net/heartbeat_monitor.h"

#include <system_error>
#include <vector>

#include "membership/failure_detector.h"
#include "net/control_connection.h"
#include "net/dialer.h"

namespace multiworld::net {

class HeartbeatMonitor::ControlConnection : public std::enable_shared_from_this<ControlConnection> {
 public:
  ControlConnection(HeartbeatMonitor& heartbeatMonitor, Route route, const Hello& hello)
      : monitor_(heartbeatMonitor), route_(std::move(route)), detector_(Clock::now()) {
    dial(hello);
  }

  ~ControlConnection() { retire(); }

  void add(uint64_t id, Watch watch) {
    detector_.require(watch.timeout, Clock::now());
    timer_ = monitor_.loop_.after({}, [this] { check(); });
    Watch& added = watches_.emplace(id, std::move(watch)).first->second;
    if (connection_) announce(id, added);
  }

  void remove(uint64_t id) {
    if (watches_.erase(id) > 0 && connection_) connection_.send(encode(ControlFrame::kUnwatch, id));
  }

  void send(uint64_t id, std::string mail) {
    const auto watch = watches_.find(id);
    if (watch == watches_.end()) return;
    if (!connection_) return watch->second.unsent.push_back(std::move(mail));
    connection_.send(encode(ControlFrame::kMembership, id, mail));
  }

 private:
  // The handshake names one member, whose key then stands for every world with the same secret.
  void dial(const Hello& hello) {
    const auto& [process, ip, port, key] = route_;
    dialer_ = std::make_unique<Dialer>(
        monitor_.loop_, Address::parse(ip, port), hello, key,
        [this, named = hello.to](Dialer::Result result) { onDialed(named, std::move(result)); });
  }

  void onDialed(MemberId named, Dialer::Result result) {
    const auto self = shared_from_this();
    dialer_.reset();
    if (result.status == HandshakeStatus::kAccepted) return open(std::move(result.connection));
    if (result.status != HandshakeStatus::kUnknown) {
      return end(result.nobodyListens ? LossReason::kClosed : LossReason::kUnreachable, result.why);
    }

    lose(LossReason::kGone, {}, [named](const Watch& watch) { return watch.hello.to == named; });
    if (watches_.empty()) return retire();
    try {
      dial(watches_.begin()->second.hello);
    } catch (const std::system_error& error) {
      end(LossReason::kUnreachable, error.what());
    }
  }

  void open(Connection connection) {
    detector_.heard(Clock::now());
    connection_ = std::move(connection);
    connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                             [this](int) { end(LossReason::kClosed, {}); }, kControlFrameLimit});
    for (auto& [id, watch] : watches_) announce(id, watch);
  }

  void announce(uint64_t id, Watch& watch) {
    connection_.send(encode(ControlFrame::kWatch, id, watch.hello.to, watch.hello.epoch,
                            watch.hello.from, detector_.beat().count()));
    for (std::string& mail : std::exchange(watch.unsent, {})) send(id, std::move(mail));
  }

  void onFrame(std::string_view frame) {
    const auto self = shared_from_this();
    detector_.heard(Clock::now());
    Reader in(frame);
    const auto type = in.get<ControlFrame>();
    if (type == ControlFrame::kHeartbeat) return;
    if (type != ControlFrame::kGossip && type != ControlFrame::kGone)
      throw ProtocolError("a stray frame");

    const auto found = watches_.find(in.get<uint64_t>());
    if (found == watches_.end()) return;  // It crossed our kUnwatch.
    if (type == ControlFrame::kGone)
      return watches_.extract(found).mapped().onLoss(LossReason::kGone, {});
    const auto onGossip = found->second.onGossip;
    onGossip(in.get<std::string>());
  }

  void check() {
    const auto self = shared_from_this();
    const Duration silence = detector_.check(Clock::now());
    timer_ = monitor_.loop_.at(detector_.nextCheck(), [this] { check(); });
    if (silence < detector_.beat()) return;
    lose(LossReason::kSilent, {},
         [silence](const Watch& watch) { return silence >= watch.timeout; });
    if (watches_.empty()) retire();
  }

  void end(LossReason loss, const std::string& why) {
    const auto self = shared_from_this();
    retire();
    lose(loss, why, [](const Watch&) { return true; });
  }

  // Handlers change `watches_`, so this goes by id.
  void lose(LossReason loss, const std::string& why, const auto& affected) {
    std::vector<uint64_t> ids;
    for (const auto& [id, watch] : watches_) {
      if (affected(watch)) ids.push_back(id);
    }
    for (const uint64_t id : ids) {
      const auto entry = watches_.extract(id);
      if (!entry) continue;
      if (connection_) connection_.send(encode(ControlFrame::kUnwatch, id));
      entry.mapped().onLoss(loss, why);
    }
  }

  // Hangs up, and leaves the route to a new line.
  void retire() {
    if (std::exchange(retired_, true)) return;
    monitor_.lines_.erase(route_);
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
  bool retired_ = false;
};

HeartbeatMonitor::Handle HeartbeatMonitor::watch(const MemberInfo& target, const Key& key,
                                                 Watch watch) {
  const Route route(target.process, target.ip, target.port, key);
  const auto found = lines_.find(route);
  const auto line = found != lines_.end()
                        ? found->second.lock()
                        : std::make_shared<ControlConnection>(*this, route, watch.hello);
  lines_[route] = line;
  const uint64_t id = nextWatch_++;
  line->add(id, std::move(watch));
  return {Subscription([line, id] { line->remove(id); }),
          [line, id](std::string mail) { line->send(id, std::move(mail)); }};
}

}  // namespace multiworld::net
