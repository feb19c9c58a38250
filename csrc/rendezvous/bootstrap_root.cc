#include "rendezvous/bootstrap_root.h"

#include <algorithm>
#include <utility>

#include "base/timing.h"

namespace multiworld::rendezvous {

BootstrapRoot::BootstrapRoot(control::LocalMember& localMember, BootstrapState& state,
                             std::function<void()> onDone)
    : localMember_(localMember),
      state_(state),
      onDone_(std::move(onDone)),
      present_{{0, localMember.info()}},
      seen_(state.request.size) {
  incoming_ = localMember_.acceptJoiners(
      [this](net::IncomingConnection incoming) { onIncoming(std::move(incoming)); });
}

void BootstrapRoot::sendHeartbeat() {
  if (state_.isDone()) return;
  sendToAll(encode(BootstrapFrame::kHeartbeat));
  heartbeatTimer_ =
      localMember_.plane().loop.after(kBootstrapHeartbeatPeriod, [this] { sendHeartbeat(); });
}

MissingRanks BootstrapRoot::missing() const {
  MissingRanks missing;
  for (int rank = 0; rank < state_.request.size; ++rank) {
    if (present_.contains(rank)) continue;
    (seen_[rank] ? missing.cameAndWent : missing.neverCame).push_back(rank);
  }
  return missing;
}

void BootstrapRoot::onOwnRecord(Time since) {
  const JoinRequest& own = state_.request;
  const bool hasSettled = Clock::now() >= later(std::max(since, lastArrival_), own.settle);
  if (own.size == 1) return sendView();
  if (hasSettled && !peerCheck_ && std::cmp_greater_equal(present_.size(), own.minSize)) found();
}

// What this member and the joiners that are present have stated.
StatedSettings BootstrapRoot::statedSoFar() const {
  StatedSettings all = state_.request.stated;
  for (const auto& [id, joiner] : joiners_) all.merge(joiner.stated);
  return all;
}

// Returns an error clause if the world cannot have these settings, or else an empty string.
std::string BootstrapRoot::objectionTo(const StatedSettings& stated) const {
  if (stated.maxSize == 0 && !stated.keepRanks) return "";
  std::string conflict = stated.conflictWith(statedSoFar());
  if (!conflict.empty() || stated.maxSize == 0 || stated.maxSize >= state_.request.size)
    return conflict;
  return concat("its initial_size is ", state_.request.size,
                ", but this process asks for a max_size of ", stated.maxSize);
}

void BootstrapRoot::onIncoming(net::IncomingConnection incoming) {
  if (state_.isDone()) return std::move(incoming).refuse(net::HandshakeStatus::kFormed);
  if (!heartbeatTimer_) sendHeartbeat();
  const uint64_t id = nextId_++;
  Connection& connection = joiners_[id].connection = std::move(incoming).accept();
  connection.setHandlers({[this, id](std::string_view frame) { onFrame(id, frame); },
                          [this, id](int) { onEnd(id); }, net::kHandshakeFrameLimit});
}

void BootstrapRoot::onFrame(uint64_t id, std::string_view frame) {
  Reader in(frame);
  if (in.get<BootstrapFrame>() != BootstrapFrame::kPeersChecked) return onJoinRequest(id, frame);
  if (peerCheck_) peerCheck_->onReply(joiners_.at(id).rank, in);
}

void BootstrapRoot::onJoinRequest(uint64_t id, std::string_view frame) {
  if (state_.isDone()) return;
  Joiner& joiner = joiners_.at(id);
  Reader in(frame);
  BootstrapFrame type{};
  int rank = 0;
  int size = 0;
  bool choseArbiter = false;
  Arbiter arbiter{};
  in.into(type, rank, size, choseArbiter, arbiter);
  if (type != BootstrapFrame::kJoinRequest || joiner.rank >= 0 || rank < kAnyRank || rank >= size) {
    throw ProtocolError("a join request is malformed");
  }
  MemberInfo info = MemberInfo::read(in);
  const StatedSettings stated = StatedSettings::read(in);

  // A joiner waits until this world has formed if it uses the other mode (a fixed rank or any
  // rank), or if the world needs no more members.
  const JoinRequest& own = state_.request;
  if (own.acceptsAnyRank() != (rank == kAnyRank) ||
      (own.acceptsAnyRank() && (own.size == 1 || peerCheck_)))
    return;
  const std::string objection = objectionTo(stated);
  if (own.acceptsAnyRank()) {
    // Another caller can take the place of this one, so the others wait on.
    if (!objection.empty()) {
      return joiner.connection.send(encode(BootstrapFrame::kReject, objection));
    }
    for (rank = 1; present_.contains(rank);) ++rank;
  }
  state_.labels[rank] = info.label;
  state_.labels[0] = localMember_.info().label;
  if (!own.acceptsAnyRank() && size != own.size) {
    return reject(concat("its members disagree on its size: rank 0 says ", own.size, " and rank ",
                         rank, " says ", size));
  }
  if (choseArbiter && arbiter != state_.config.arbiter) {
    return reject(concat("its members disagree on its arbiter: rank 0 has ",
                         quote(nameOf(state_.config.arbiter)), " and rank ", rank, " wants ",
                         quote(nameOf(arbiter))));
  }
  if (!objection.empty()) {
    return reject(concat("its members disagree on keep_ranks: rank ", rank, " says ",
                         stated.keepRanks.value_or(false) ? "True" : "False",
                         " and another does not"));
  }
  if (const auto holder = present_.find(rank); holder != present_.end()) {
    const MemberInfo& first = holder->second;
    const std::string why =
        concat("rank ", rank, " is claimed twice, from ", joinHostPort(first.ip, first.port),
               " and from ", joinHostPort(info.ip, info.port));
    state_.labels[rank] = first.label;
    return reject(withLabels(why, state_.labelOf()) +
                  labelsFor(why, [&info](int) { return info.label; }, "is also"));
  }
  joiner.rank = rank;
  joiner.stated = stated;
  lastArrival_ = Clock::now();
  seen_[rank] = true;
  present_.emplace(rank, std::move(info));
  onPresenceChange();
}

// A LivenessProbe disconnects without a join request. That must not complete a world of size one,
// whose root may not own the record yet.
void BootstrapRoot::onEnd(uint64_t id) {
  const bool wasPresent = present_.erase(joiners_.at(id).rank) > 0;
  joiners_.erase(id);
  if (!wasPresent || state_.isDone()) return;
  if (peerCheck_) {  // The joiners for which there was no room then send their requests again.
    peerCheck_.reset();
    std::erase_if(joiners_, [](const auto& entry) { return entry.second.rank < 0; });
  }
  onPresenceChange();
}

void BootstrapRoot::onPresenceChange() {
  if (std::cmp_less(present_.size(), state_.request.size)) {
    if (missingRanksTimer_) return;
    missingRanksTimer_ = localMember_.plane().loop.after(kMissingRanksPeriod, [this] {
      missingRanksTimer_ = {};
      const auto [neverCame, cameAndWent] = missing();
      Writer frame;
      frame.put(BootstrapFrame::kMissingRanks, neverCame, cameAndWent);
      for (const int rank : cameAndWent) frame.put(state_.labels.at(rank));
      sendToAll(frame.take());
    });
    return;
  }
  found();
}

void BootstrapRoot::found() {
  missingRanksTimer_ = {};
  if (state_.checksPeers && PeerCheck::isNeeded(present_)) return checkPeers();
  sendView();
}

void BootstrapRoot::checkPeers() {
  const PeerCheck& check = peerCheck_.emplace(
      localMember_, present_, std::bind_front(&BootstrapRoot::onPeersChecked, this));
  for (auto& [id, joiner] : joiners_) {
    if (joiner.rank >= 0) joiner.connection.send(check.requestFor(present_.at(joiner.rank)));
  }
}

void BootstrapRoot::onPeersChecked(const std::string& failure) {
  peerCheck_.reset();
  if (state_.isDone()) return;
  if (failure.empty()) return sendView();
  const std::string why = withLabels(failure, state_.labelOf());
  sendToAll(encode(BootstrapFrame::kUseHostName, why));
  state_.addressChange.emplace("", why);
  onDone_();
}

void BootstrapRoot::sendView() {
  const StatedSettings stated = statedSoFar();
  View view{0, {}, state_.config};
  view.config.maxSize = stated.maxSize;
  view.config.keepRanks = stated.keepRanks.value_or(false);
  for (const auto& [rank, info] : present_) view.members.push_back(info);
  Writer frame;
  view.write(frame.put(BootstrapFrame::kView));
  sendToAll(frame.take());
  state_.view = std::move(view);
  onDone_();
}

// Every joiner gets the error, because there is no way to tell whose arguments are wrong.
void BootstrapRoot::reject(std::string why) {
  missingRanksTimer_ = {};
  why = withLabels(why, state_.labelOf());
  const std::string frame = encode(BootstrapFrame::kReject, why);
  for (auto& [id, joiner] : joiners_) joiner.connection.send(frame);
  state_.error = std::move(why);
  onDone_();
}

void BootstrapRoot::sendToAll(const std::string& frame) {
  for (auto& [id, joiner] : joiners_) {
    if (joiner.rank >= 0) joiner.connection.send(frame);
  }
}

}  // namespace multiworld::rendezvous
