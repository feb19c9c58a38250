#include "control/application.h"

#include "base/timing.h"

namespace multiworld::control {
namespace {

constexpr size_t kViewLimit = kMaxMembers * kHandshakeFrameLimit;

}  // namespace

Application::Application(Seat& seat, const Card& founder, Founding& founding,
                         std::function<void()> onChange)
    : seat_(seat),
      founder_("the rank 0 at " + joinHostPort(founder.ip, founder.port)),
      founding_(founding),
      onChange_(std::move(onChange)) {
  EventLoop& loop = seat_.plane().loop;
  dial_ = std::make_unique<Dial>(loop, Address::parse(founder.ip, founder.port),
                                 seat_.hello(Purpose::kJoin, founder.id, 0), seat_.key(),
                                 [this](Dial::Result result) { onDialed(std::move(result)); });
  patience_ = loop.after(seat_.heartbeatTimeout(), [this] {
    dial_.reset();
    enter(Stage::kDead, founder_ + " does not answer");
  });
}

void Application::onDialed(Dial::Result result) {
  dial_.reset();
  patience_ = {};
  switch (result.verdict) {
    case Verdict::kAccepted: break;
    case Verdict::kFormed:
      return enter(Stage::kFormed, concat(founder_, " is still in an earlier world of this name"));
    case Verdict::kWrongSecret:
      founding_.refusal = founder_ + " has another secret";
      return onChange_();
    case Verdict::kIncompatible:
      founding_.refusal =
          concat(founder_, " runs an incompatible release of multiworld: ", result.why);
      return onChange_();
    case Verdict::kUnreachable:
      return enter(Stage::kDead, concat(founder_, " cannot be reached (", result.why,
                                        "); if it is running, set MULTIWORLD_SOCKET_IFNAME there"));
    default: return enter(Stage::kDead, {});
  }

  connection_ = std::move(result.connection);
  connection_.setHandlers({[this](std::string_view frame) { onFrame(frame); },
                           [this](int) { enter(Stage::kDead, {}); }, kViewLimit});
  Writer application;
  seat_.card().write(application.put(FoundingFrame::kApply, founding_.rank, founding_.size));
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
    founding_.roster = {readRanks(in, founding_.size), readRanks(in, founding_.size)};
  } else if (type == FoundingFrame::kReject) {
    founding_.refusal = printable(in.get<std::string>());
  } else if (type == FoundingFrame::kWelcome) {
    View view = View::read(in);
    if (view.size() != founding_.size || view.rankOf(seat_.card().id) != founding_.rank) {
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

}  // namespace multiworld::control
