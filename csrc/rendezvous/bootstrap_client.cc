#include "rendezvous/bootstrap_client.h"

#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::rendezvous {

BootstrapClient::BootstrapClient(control::LocalMember& localMember, const MemberInfo& founder,
                                 BootstrapState& state, std::function<void()> onChange)
    : localMember_(localMember),
      founder_("the rank 0 at " + joinHostPort(founder.ip, founder.port)),
      state_(state),
      onChange_(std::move(onChange)) {
  EventLoop& loop = localMember_.plane().loop;
  dialer_ = std::make_unique<net::Dialer>(
      loop, Address::parse(founder.ip, founder.port),
      localMember_.hello(net::Purpose::kJoin, founder.id, 0), localMember_.key(),
      [this](net::Dialer::Result result) { onDialed(std::move(result)); });
  timeout_ = loop.after(localMember_.heartbeatTimeout(), [this] {
    dialer_.reset();
    enter(Stage::kDead, founder_ + " does not answer");
  });
}

void BootstrapClient::onDialed(net::Dialer::Result result) {
  dialer_.reset();
  timeout_ = {};
  switch (result.status) {
    case net::HandshakeStatus::kAccepted: break;
    case net::HandshakeStatus::kFormed:
      return enter(Stage::kFormed, concat(founder_, " is still in an earlier world of this name"));
    case net::HandshakeStatus::kWrongSecret:
    case net::HandshakeStatus::kIncompatible:
      state_.refusal = concat(founder_, " ", net::Dialer::objection(result));
      return onChange_();
    case net::HandshakeStatus::kUnreachable:
      return enter(Stage::kDead, concat(founder_, " cannot be reached (", result.why,
                                        "); if it is running, set MULTIWORLD_SOCKET_IFNAME there"));
    default: return enter(Stage::kDead, {});
  }

  connection_ = std::move(result.connection);
  connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                           [this](int) { enter(Stage::kEnded, {}); }, net::kControlFrameLimit});
  const JoinRequest& request = state_.request;
  Writer application;
  localMember_.info().write(application.put(BootstrapFrame::kApply, request.rank, request.size,
                                            request.arbiter.has_value(),
                                            request.arbiter.value_or(Arbiter{})));
  connection_.send(application.take());
  enter(Stage::kWaiting, {});
}

bool BootstrapClient::isAttended() const {
  return stage_ == Stage::kWaiting && Clock::now() < heard_ + 5 * kBootstrapHeartbeatPeriod;
}

void BootstrapClient::onFrame(std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<BootstrapFrame>();
  heard_ = Clock::now();
  if (type == BootstrapFrame::kHeartbeat) return;
  if (type == BootstrapFrame::kMissingRanks) {
    state_.roster = {readRanks(in, kMaxMembers), readRanks(in, kMaxMembers)};
  } else if (type == BootstrapFrame::kReject) {
    state_.refusal = printable(in.get<std::string>());
  } else if (type == BootstrapFrame::kWelcome) {
    View view = View::read(in);
    const int rank = view.rankOf(localMember_.info().id);
    const JoinRequest& request = state_.request;
    if (request.isOpen() ? rank < 0 : view.size() != request.size || rank != request.rank) {
      throw ProtocolError("a view has no place for this member");
    }
    state_.view = std::move(view);
  } else {
    throw ProtocolError("a stray frame");
  }
  onChange_();
}

void BootstrapClient::enter(Stage stage, std::string obstacle) {
  stage_ = stage;
  obstacle_ = std::move(obstacle);
  onChange_();
}

}  // namespace multiworld::rendezvous
