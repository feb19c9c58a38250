#include "rendezvous/bootstrap_root.h"

#include "base/timing.h"

namespace multiworld::rendezvous {

Gathering::Gathering(control::Seat& seat, Founding& founding, std::function<void()> onSettled)
    : seat_(seat),
      founding_(founding),
      onSettled_(std::move(onSettled)),
      present_{{0, seat.card()}},
      seen_(founding.claim.size) {
  arrivals_ = seat_.takeJoiners([this](net::Arrival arrival) { onArrival(std::move(arrival)); });
  beat();
}

void Gathering::beat() {
  if (founding_.settled()) return;
  sendToAll(encode(FoundingFrame::kBeat));
  beating_ = seat_.plane().loop.after(kFoundingBeat, [this] { beat(); });
}

Roster Gathering::roster() const {
  Roster roster;
  for (int rank = 0; rank < founding_.claim.size; ++rank) {
    if (present_.contains(rank)) continue;
    (seen_[rank] ? roster.cameAndWent : roster.neverCame).push_back(rank);
  }
  return roster;
}

void Gathering::onArrival(net::Arrival arrival) {
  if (founding_.settled()) return std::move(arrival).refuse(net::Verdict::kFormed);
  const uint64_t id = nextId_++;
  Connection& connection = applicants_[id].connection = std::move(arrival).accept();
  connection.setHandlers({[this, id](std::string_view frame) { onApplication(id, frame); },
                          [this, id](int) { onEnd(id); }, net::kHandshakeFrameLimit});
}

void Gathering::onApplication(uint64_t id, std::string_view frame) {
  if (founding_.settled()) return;
  Applicant& applicant = applicants_.at(id);
  Reader in(frame);
  FoundingFrame type{};
  int rank = 0;
  int size = 0;
  bool choseArbiter = false;
  Arbiter arbiter{};
  in.into(type, rank, size, choseArbiter, arbiter);
  if (type != FoundingFrame::kApply || applicant.rank >= 0 || rank < kAnyRank || rank >= size) {
    throw ProtocolError("a bad application");
  }
  Card card = Card::read(in);

  // One who came the other way, or too late, waits until this world has formed.
  const Claim& own = founding_.claim;
  if (own.isOpen() != (rank == kAnyRank) || (own.isOpen() && own.size == 1)) return;
  if (own.isOpen()) {
    for (rank = 1; present_.contains(rank);) ++rank;
  } else if (size != own.size) {
    return reject(concat("its members disagree on its size: rank 0 says ", own.size, " and rank ",
                         rank, " says ", size));
  }
  if (choseArbiter && arbiter != founding_.charter.arbiter) {
    return reject(concat("its members disagree on its arbiter: rank 0 has ",
                         quote(nameOf(founding_.charter.arbiter)), " and rank ", rank, " wants ",
                         quote(nameOf(arbiter))));
  }
  if (const auto holder = present_.find(rank); holder != present_.end()) {
    return reject(concat("rank ", rank, " is claimed twice, from ",
                         joinHostPort(holder->second.ip, holder->second.port), " and from ",
                         joinHostPort(card.ip, card.port)));
  }
  applicant.rank = rank;
  seen_[rank] = true;
  present_.emplace(rank, std::move(card));
  onChange();
}

// A census hangs up without applying. That must not complete a world of one, whose would-be founder
// may not hold the name.
void Gathering::onEnd(uint64_t id) {
  const bool wasPresent = present_.erase(applicants_.at(id).rank) > 0;
  applicants_.erase(id);
  if (wasPresent && !founding_.settled()) onChange();
}

void Gathering::onChange() {
  if (std::cmp_less(present_.size(), founding_.claim.size)) {
    if (telling_) return;
    telling_ = seat_.plane().loop.after(kRosterPeriod, [this] {
      telling_ = {};
      const auto [neverCame, cameAndWent] = roster();
      sendToAll(encode(FoundingFrame::kRoster, neverCame, cameAndWent));
    });
    return;
  }
  telling_ = {};
  View view{0, {}, founding_.charter};
  for (const auto& [rank, card] : present_) view.members.push_back(card);
  Writer welcome;
  view.write(welcome.put(FoundingFrame::kWelcome));
  sendToAll(welcome.take());
  founding_.view = std::move(view);
  onSettled_();
}

// Everyone is told, not only the latecomer: nobody can know whose arguments are the wrong ones.
void Gathering::reject(std::string why) {
  telling_ = {};
  const std::string frame = encode(FoundingFrame::kReject, why);
  for (auto& [id, applicant] : applicants_) applicant.connection.send(frame);
  founding_.refusal = std::move(why);
  onSettled_();
}

void Gathering::sendToAll(const std::string& frame) {
  for (auto& [id, applicant] : applicants_) {
    if (applicant.rank >= 0) applicant.connection.send(frame);
  }
}

}  // namespace multiworld::rendezvous
