#include "rendezvous/bootstrap_client.h"

#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::rendezvous {

Application::Application(control::Seat& seat, const Card& founder, Founding& founding,
                         std::function<void()> onChange)
    : seat_(seat),
      founder_("the rank 0 at " + joinHostPort(founder.ip, founder.port)),
      founding_(founding),
      onChange_(std::move(onChange)) {
  EventLoop& loop = seat_.plane().loop;
  dial_ = std::make_unique<net::Dial>(loop, Address::parse(founder.ip, founder.port),
                                 seat_.hello(net::Purpose::kJoin, founder.id, 0), seat_.key(),
                                 [this](net::Dial::Result result) { onDialed(std::move(result)); });
  patience_ = loop.after(seat_.heartbeatTimeout(), [this] {
    dial_.reset();
    enter(Stage::kDead, founder_ + " does not answer");
  });
}

void Application::onDialed(net::Dial::Result result) {
  dial_.reset();
  patience_ = {};
  switch (result.verdict) {
    case net::Verdict::kAccepted: break;
    case net::Verdict::kFormed:
      return enter(Stage::kFormed, concat(founder_, " is still in an earlier world of this name"));
    case net::Verdict::kWrongSecret:
    case net::Verdict::kIncompatible:
      founding_.refusal = concat(founder_, " ", net::Dial::objection(result));
      return onChange_();
    case net::Verdict::kUnreachable:
      return enter(Stage::kDead, concat(founder_, " cannot be reached (", result.why,
                                        "); if it is running, set MULTIWORLD_SOCKET_IFNAME there"));
    default: return enter(Stage::kDead, {});
  }

  connection_ = std::move(result.connection);
  connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                           [this](int) { enter(Stage::kEnded, {}); }, net::kLineFrameLimit});
  const Claim& claim = founding_.claim;
  Writer application;
  seat_.card().write(application.put(FoundingFrame::kApply, claim.rank, claim.size,
                                     claim.arbiter.has_value(), claim.arbiter.value_or(Arbiter{})));
  connection_.send(application.take());
  enter(Stage::kWaiting, {});
}

bool Application::isAttended() const {
  return stage_ == Stage::kWaiting && Clock::now() < heard_ + 5 * kFoundingBeat;
}

void Application::onFrame(std::string_view frame) {
  Reader in(frame);
  const auto type = in.get<FoundingFrame>();
  heard_ = Clock::now();
  if (type == FoundingFrame::kBeat) return;
  if (type == FoundingFrame::kRoster) {
    founding_.roster = {readRanks(in, kMaxMembers), readRanks(in, kMaxMembers)};
  } else if (type == FoundingFrame::kReject) {
    founding_.refusal = printable(in.get<std::string>());
  } else if (type == FoundingFrame::kWelcome) {
    View view = View::read(in);
    const int rank = view.rankOf(seat_.card().id);
    const Claim& claim = founding_.claim;
    if (claim.isOpen() ? rank < 0 : view.size() != claim.size || rank != claim.rank) {
      throw ProtocolError("a view has no place for this member");
    }
    founding_.view = std::move(view);
  } else {
    throw ProtocolError("a stray frame");
  }
  onChange_();
}

void Application::enter(Stage stage, std::string obstacle) {
  stage_ = stage;
  obstacle_ = std::move(obstacle);
  onChange_();
}

}  // namespace multiworld::rendezvous
