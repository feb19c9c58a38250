#include "rendezvous/bootstrap_root.h"

#include "base/timing.h"

namespace multiworld::rendezvous {

BootstrapRoot::BootstrapRoot(control::LocalMember& localMember, BootstrapState& state,
                             std::function<void()> onSettled)
    : localMember_(localMember),
      state_(state),
      onSettled_(std::move(onSettled)),
      present_{{0, localMember.info()}},
      seen_(state.request.size) {
  incoming_ = localMember_.takeJoiners(
      [this](net::IncomingConnection incoming) { onIncoming(std::move(incoming)); });
  beat();
}

void BootstrapRoot::beat() {
  if (state_.settled()) return;
  sendToAll(encode(BootstrapFrame::kHeartbeat));
  beating_ = localMember_.plane().loop.after(kBootstrapHeartbeatPeriod, [this] { beat(); });
}

MissingRanks BootstrapRoot::roster() const {
  MissingRanks roster;
  for (int rank = 0; rank < state_.request.size; ++rank) {
    if (present_.contains(rank)) continue;
    (seen_[rank] ? roster.cameAndWent : roster.neverCame).push_back(rank);
  }
  return roster;
}

void BootstrapRoot::onIncoming(net::IncomingConnection incoming) {
  if (state_.settled()) return std::move(incoming).refuse(net::HandshakeStatus::kFormed);
  const uint64_t id = nextId_++;
  Connection& connection = joiners_[id].connection = std::move(incoming).accept();
  connection.setHandlers({[this, id](std::string_view frame) { onApplication(id, frame); },
                          [this, id](int) { onEnd(id); }, net::kHandshakeFrameLimit});
}

void BootstrapRoot::onApplication(uint64_t id, std::string_view frame) {
  if (state_.settled()) return;
  Joiner& joiner = joiners_.at(id);
  Reader in(frame);
  BootstrapFrame type{};
  int rank = 0;
  int size = 0;
  bool choseArbiter = false;
  Arbiter arbiter{};
  in.into(type, rank, size, choseArbiter, arbiter);
  if (type != BootstrapFrame::kApply || joiner.rank >= 0 || rank < kAnyRank || rank >= size) {
    throw ProtocolError("a bad application");
  }
  MemberInfo info = MemberInfo::read(in);

  // One who came the other way, or too late, waits until this world has formed.
  const JoinRequest& own = state_.request;
  if (own.isOpen() != (rank == kAnyRank) || (own.isOpen() && own.size == 1)) return;
  if (own.isOpen()) {
    for (rank = 1; present_.contains(rank);) ++rank;
  } else if (size != own.size) {
    return reject(concat("its members disagree on its size: rank 0 says ", own.size, " and rank ",
                         rank, " says ", size));
  }
  if (choseArbiter && arbiter != state_.config.arbiter) {
    return reject(concat("its members disagree on its arbiter: rank 0 has ",
                         quote(nameOf(state_.config.arbiter)), " and rank ", rank, " wants ",
                         quote(nameOf(arbiter))));
  }
  if (const auto holder = present_.find(rank); holder != present_.end()) {
    return reject(concat("rank ", rank, " is claimed twice, from ",
                         joinHostPort(holder->second.ip, holder->second.port), " and from ",
                         joinHostPort(info.ip, info.port)));
  }
  joiner.rank = rank;
  seen_[rank] = true;
  present_.emplace(rank, std::move(info));
  onChange();
}

// A census hangs up without applying. That must not complete a world of one, whose would-be founder
// may not hold the name.
void BootstrapRoot::onEnd(uint64_t id) {
  const bool wasPresent = present_.erase(joiners_.at(id).rank) > 0;
  joiners_.erase(id);
  if (wasPresent && !state_.settled()) onChange();
}

void BootstrapRoot::onChange() {
  if (std::cmp_less(present_.size(), state_.request.size)) {
    if (telling_) return;
    telling_ = localMember_.plane().loop.after(kMissingRanksPeriod, [this] {
      telling_ = {};
      const auto [neverCame, cameAndWent] = roster();
      sendToAll(encode(BootstrapFrame::kMissingRanks, neverCame, cameAndWent));
    });
    return;
  }
  telling_ = {};
  View view{0, {}, state_.config};
  for (const auto& [rank, info] : present_) view.members.push_back(info);
  Writer welcome;
  view.write(welcome.put(BootstrapFrame::kWelcome));
  sendToAll(welcome.take());
  state_.view = std::move(view);
  onSettled_();
}

// Everyone is told, not only the latecomer: nobody can know whose arguments are the wrong ones.
void BootstrapRoot::reject(std::string why) {
  telling_ = {};
  const std::string frame = encode(BootstrapFrame::kReject, why);
  for (auto& [id, joiner] : joiners_) joiner.connection.send(frame);
  state_.refusal = std::move(why);
  onSettled_();
}

void BootstrapRoot::sendToAll(const std::string& frame) {
  for (auto& [id, joiner] : joiners_) {
    if (joiner.rank >= 0) joiner.connection.send(frame);
  }
}

}  // namespace multiworld::rendezvous
