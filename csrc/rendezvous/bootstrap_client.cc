#include "rendezvous/bootstrap_client.h"

#include <system_error>

#include "base/timing.h"
#include "net/control_connection.h"
#include "rendezvous/address_change.h"

namespace multiworld::rendezvous {

BootstrapClient::BootstrapClient(control::LocalMember& localMember, const MemberInfo& root,
                                 BootstrapState& state, std::function<void()> onChange)
    : localMember_(localMember),
      root_(root),
      rootName_("the rank 0 at " + joinHostPort(root.ip, root.port)),
      state_(state),
      onChange_(std::move(onChange)),
      problem_(concat(rootName_, " does not answer; ", net::kUnreachableRemedy)) {
  EventLoop& loop = localMember_.plane().loop;
  dialer_ = std::make_unique<net::Dialer>(
      loop, Address::parse(root.ip, root.port), localMember_.hello(net::Purpose::kJoin, root.id, 0),
      localMember_.key(), [this](net::Dialer::Result result) { onConnected(std::move(result)); });
  timeout_ = loop.after(localMember_.heartbeatTimeout(), [this] {
    const bool isUnanswered = dialer_->isUnanswered();
    dialer_.reset();
    isUnanswered ? onUnreachable("No answer", true)
                 : setStage(Stage::kDead, rootName_ + " does not answer");
  });
}

void BootstrapClient::onUnreachable(const std::string& why, bool blamesAddress) {
  if (blamesAddress) dialFailure_ = why;
  setStage(Stage::kDead,
           concat(rootName_, " cannot be reached (", why, "); ", net::kUnreachableRemedy));
}

void BootstrapClient::onConnected(net::Dialer::Result result) {
  dialer_.reset();
  timeout_ = {};
  switch (result.status) {
    case net::HandshakeStatus::kAccepted: break;
    case net::HandshakeStatus::kFormed:
      return setStage(Stage::kFormed,
                      concat(rootName_, " is still in an earlier world of this name"));
    case net::HandshakeStatus::kWrongSecret:
    case net::HandshakeStatus::kIncompatible:
      state_.error = concat(rootName_, " ", net::Dialer::fatalReason(result));
      return onChange_();
    case net::HandshakeStatus::kUnreachable: return onUnreachable(result.why, !result.wasClosed);
    default: return onUnreachable("The process there does not know it", true);
  }

  // Only now, so that neither a stale record nor a forged one can make this member listen
  // elsewhere.
  try {
    if (auto change = addressTowards(localMember_, {&root_, 1})) {
      state_.addressChange = std::move(change);
      return onChange_();
    }
  } catch (const std::system_error& error) {
    state_.error = error.what();
    return onChange_();
  }

  connection_ = std::move(result.connection);
  connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                           [this](int) { setStage(Stage::kEnded, {}); }, net::kControlFrameLimit});
  const JoinRequest& request = state_.request;
  Writer frame;
  localMember_.info().write(frame.put(BootstrapFrame::kJoinRequest, request.rank, request.size,
                                      request.arbiter.has_value(),
                                      request.arbiter.value_or(Arbiter{})));
  request.stated.write(frame);
  connection_.send(frame.take());
  setStage(Stage::kWaiting, {});
}

bool BootstrapClient::isRootResponsive() const {
  return stage_ == Stage::kWaiting && Clock::now() < lastHeard_ + 5 * kBootstrapHeartbeatPeriod;
}

void BootstrapClient::onFrame(std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<BootstrapFrame>();
  lastHeard_ = Clock::now();
  if (type == BootstrapFrame::kHeartbeat) return;
  if (type == BootstrapFrame::kMissingRanks) {
    state_.missing = {readRanks(in, kMaxMembers), readRanks(in, kMaxMembers)};
    for (const int rank : state_.missing.cameAndWent) state_.labels[rank] = readLabel(in);
  } else if (type == BootstrapFrame::kCheckPeers) {
    peerDials_ = PeerCheck::answer(localMember_, in, state_.checksPeers,
                                   [this](const std::string& reply) { connection_.send(reply); });
  } else if (type == BootstrapFrame::kUseHostName) {
    const std::string why = printable(in.get<std::string>());
    if (localMember_.mayChangeAddress()) state_.addressChange.emplace("", why);
  } else if (type == BootstrapFrame::kReject) {
    state_.error = printable(in.get<std::string>());
  } else if (type == BootstrapFrame::kView) {
    View view = View::read(in);
    const int rank = view.rankOf(localMember_.info().id);
    const JoinRequest& request = state_.request;
    if (request.acceptsAnyRank() ? rank < 0 : view.size() != request.size || rank != request.rank) {
      throw ProtocolError("the view does not match this member's join request");
    }
    state_.view = std::move(view);
  } else {
    throw ProtocolError("an unexpected frame");
  }
  onChange_();
}

void BootstrapClient::setStage(Stage stage, std::string problem) {
  peerDials_.reset();
  stage_ = stage;
  problem_ = std::move(problem);
  onChange_();
}

}  // namespace multiworld::rendezvous
