#include "control/status_server.h"

#include <algorithm>
#include <unordered_set>

#include "base/timing.h"
#include "control/session.h"

namespace multiworld::control {
namespace {

// These bound a report's size, and what a client that does not read can cost.
constexpr size_t kMaxDepartures = 32;
constexpr size_t kMaxShares = 8;
constexpr size_t kMaxOutsideWaits = 4;
constexpr size_t kMaxReplies = 4;

// `ranks` holds the world's rank of each of the session's members, and is empty for the world.
StatusReport::Group groupOf(const Session& session, const std::vector<int>& ranks, Time now) {
  const auto inWorld = [&ranks](int rank) { return ranks.empty() ? rank : ranks.at(rank); };
  StatusReport::Group group{session.world(), session.collectivesCalled(), ranks};
  for (Wait& wait : session.waits().current(now)) {
    // The end of an epoch fails its operations, if not at once.
    if (session.status().ended() && wait.kind != Wait::Kind::kRegroup) continue;
    std::ranges::transform(wait.peers, wait.peers.begin(), inWorld);
    group.waits.push_back(
        {wait.kind, wait.describe(), wait.sequence, std::move(wait.peers), now - wait.since});
  }
  group.shares = session.waits().recentShares(now, kMaxShares);
  for (WaitLog::Share& share : group.shares) share.rank = inWorld(share.rank);
  return group;
}

}  // namespace

StatusServer::StatusServer(ControlPlane& plane, const net::Key& key) : plane_(plane), key_(key) {
  plane_.statusServers.insert(this);
}

void StatusServer::answer(net::IncomingConnection incoming) {
  const std::string frame = report().encode();
  Connection connection = std::move(incoming).accept();
  connection.send(frame);
  if (!connection.hasBacklog()) return;  // The kernel delivers it after the socket has closed.

  if (replies_.size() >= kMaxReplies) replies_.erase(replies_.begin());
  const uint64_t id = nextId_++;
  connection.setHandlers({[](std::string_view) {}, [this, id](int) { replies_.erase(id); }, 0});
  replies_[id] = {std::move(connection),
                  plane_.loop.after(kHandshakeTimeout, [this, id] { replies_.erase(id); })};
}

StatusReport StatusServer::report() const {
  const Time now = Clock::now();
  if (session_ == nullptr) return {now - start_};

  const Session& session = *session_;
  StatusReport report{now - session.waits().lastActive(), true, session.view().epoch,
                      session.view().size()};
  report.step = session.program().step();
  report.isBusy = session.program().isBusy();
  if (const auto error = session.status().revokeError()) {
    report.failure = error->failure;
    report.failureAge = now - session.status().endTime();
  }
  for (int rank = 0; rank < report.size; ++rank) {
    if (session.gossip().departed()[rank]) report.departed.push_back(rank);
  }

  std::set<const Session*> own{&session};
  report.groups.push_back(groupOf(session, {}, now));
  for (const auto& [subsession, ranks] : session.subsessions()) {
    own.insert(subsession);
    report.groups.push_back(groupOf(*subsession, ranks, now));
    report.idle = std::min(report.idle, now - subsession->waits().lastActive());
  }
  addOutsideWaits(report, own, now);
  for (const Departure& departure : departures_) {
    report.departures.emplace_back(departure.report).age = now - departure.time;
  }
  return report;
}

// Without these, a process that waits in another world would seem stuck in its own code. The client
// has proved only that it holds this world's secret, so it learns nothing of worlds with another.
void StatusServer::addOutsideWaits(StatusReport& report, const std::set<const Session*>& own,
                                   Time now) const {
  for (const StatusServer* other : plane_.statusServers) {
    const Session* session = other->session_;
    if (session == nullptr || own.contains(session) || other->key_ != key_) continue;
    // Another member of the same world is another thread of the program.
    if (session->view().config == session_->view().config) continue;
    for (const Wait& wait : session->waits().current(now)) {
      if (report.outsideWaits.size() == kMaxOutsideWaits) return;
      if (wait.kind == Wait::Kind::kBackground) continue;
      if (session->status().ended() && wait.kind != Wait::Kind::kRegroup) continue;
      const std::string peer = wait.peers.empty() ? "" : session->view().labelOf()(wait.peers[0]);
      report.outsideWaits.push_back({session->world(), wait.describe(), peer, now - wait.since});
    }
  }
}

void StatusServer::onStart(Session& session) {
  // This comes first, so that the pointer is right even if what follows runs out of memory.
  const Session* previous = std::exchange(session_, &session);
  const std::map<int, Loss> losses = std::exchange(losses_, {});
  if (previous == nullptr) return;
  session.program().continueFrom(previous->program());

  std::unordered_set<MemberId> staying;
  for (const MemberInfo& member : session.view().members) staying.insert(member.id);
  for (int rank = 0; rank < previous->view().size(); ++rank) {
    if (staying.contains(previous->view().members[rank].id)) continue;
    if (departures_.size() == kMaxDepartures) departures_.pop_front();
    departures_.push_back(explainDeparture(*previous, losses, rank));
  }
}

// An epoch's failure names only its first culprits. Of any further loss, only the neighbours know.
StatusServer::Departure StatusServer::explainDeparture(const Session& session,
                                                       const std::map<int, Loss>& losses,
                                                       int rank) {
  Departure departure{{session.view().members[rank], session.view().epoch, rank}, Clock::now()};
  StatusReport::Departure& report = departure.report;
  report.member.metadata.clear();
  const auto error = session.status().revokeError();
  if (error && std::ranges::count(error->failure.ranks, rank) > 0) {
    report.cause = error->failure.cause;
    report.detail = error->failure.detail;
    departure.time = session.status().endTime();
  } else if (session.gossip().departed()[rank]) {
    report.cause = Cause::kLeft;
  } else if (const auto loss = losses.find(rank); loss != losses.end()) {
    report.cause = loss->second.cause;
    departure.time = loss->second.time;
  }
  return departure;
}

void StatusServer::onLoss(const Session& session, int peer, net::LossReason reason) {
  // A member that is gone from this epoch may have moved to the next.
  if (&session != session_ || reason == net::LossReason::kGone) return;
  const Cause cause = reason == net::LossReason::kClosed ? Cause::kExited : Cause::kSilent;
  losses_.try_emplace(peer, Loss{cause, Clock::now()});
}

void StatusServer::onLeave(const Session& session) {
  if (&session == session_) session_ = nullptr;
}

}  // namespace multiworld::control
