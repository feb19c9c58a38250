#include "membership/joiners.h"

#include <algorithm>
#include <utility>

namespace multiworld {

bool Joiner::precedes(const Joiner& other) const {
  if (!terms.isBound() || !other.terms.isBound()) return other.terms.isBound();
  return std::pair(terms.order, info.id) < std::pair(other.terms.order, other.info.id);
}

void Joiner::write(Writer& out) const {
  info.write(out);
  terms.write(out);
  out.put(state);
}

Joiner Joiner::read(Reader& in) {
  return {MemberInfo::read(in), JoinTerms::read(in), in.get<State>()};
}

bool JoinerQueue::onRequest(const MemberInfo& info, const JoinTerms& terms) {
  const auto [entry, isNew] = joiners_.try_emplace(info.id, Entry{{info, terms}});
  entry->second.deadline = kNever;
  return std::exchange(entry->second.joiner.state, Joiner::State::kAnswered) !=
             Joiner::State::kAnswered ||
         isNew;
}

void JoinerQueue::eraseMembers(const View& view) {
  for (const MemberInfo& member : view.members) joiners_.erase(member.id);
}

void JoinerQueue::poll(Time deadline) {
  for (auto& [id, entry] : joiners_) {
    if (!entry.joiner.terms.isBound() || entry.joiner.state != Joiner::State::kAnswered) continue;
    entry.joiner.state = Joiner::State::kPolled;
    entry.deadline = deadline;
  }
}

bool JoinerQueue::expire(Time now) {
  bool changed = false;
  for (auto& [id, entry] : joiners_) {
    if (entry.deadline > now) continue;
    entry.joiner.state = Joiner::State::kSilent;
    entry.deadline = kNever;
    changed = true;
  }
  return changed;
}

Time JoinerQueue::nextExpiry() const {
  Time next = kNever;
  for (const auto& [id, entry] : joiners_) next = std::min(next, entry.deadline);
  return next;
}

std::vector<Joiner> JoinerQueue::all() const {
  std::vector<Joiner> list;
  list.reserve(joiners_.size());
  for (const auto& [id, entry] : joiners_) list.push_back(entry.joiner);
  return list;
}

std::vector<Joiner> JoinerQueue::responsive() const {
  std::vector<Joiner> list;
  for (const auto& [id, entry] : joiners_) {
    const Joiner& joiner = entry.joiner;
    if (joiner.state != Joiner::State::kSilent) list.push_back({joiner.info, joiner.terms});
  }
  std::ranges::stable_sort(list, &Joiner::precedes);
  return list;
}

std::vector<Joiner> JoinerQueue::spares(int members) const {
  std::vector<Joiner> list;
  for (Joiner& joiner : responsive()) {
    if (joiner.terms.hasRoomBeside(members)) {
      ++members;
    } else if (joiner.terms.isBound()) {
      list.push_back(std::move(joiner));
    }
  }
  return list;
}

}  // namespace multiworld
