#include "membership/selection.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "base/text.h"

namespace multiworld {
namespace {

// Two members that cannot reach each other would break every new epoch, so one must be dropped from
// `kept`. The member with the most conflicts goes first, because a partitioned member conflicts
// with many. Ties go against the member that more others accuse, and then against the higher rank.
void resolveConflicts(const std::vector<Participant>& participants, std::vector<bool>& kept) {
  const int size = static_cast<int>(kept.size());
  std::map<int, std::set<int>> conflicts;
  std::map<int, int> accusers;
  for (int rank = 0; rank < size; ++rank) {
    if (!kept[rank]) continue;
    for (const int accused : participants[rank].checkIn->unreachable) {
      if (accused >= size || accused == rank || !kept[accused]) continue;
      conflicts[rank].insert(accused);
      conflicts[accused].insert(rank);
      ++accusers[accused];
    }
  }
  while (!conflicts.empty()) {
    const auto worst = conflicts.extract(std::ranges::max_element(conflicts, {}, [&](auto& entry) {
      return std::tuple(entry.second.size(), accusers[entry.first], entry.first);
    }));
    kept[worst.key()] = false;
    for (const int other : worst.mapped()) {
      conflicts[other].erase(worst.key());
      if (conflicts[other].empty()) conflicts.erase(other);
    }
  }
}

// The newcomers that were reported by a survivor, or by a member that is left out only because it
// has not called regroup(). Each has the worst state that any of those reports for it.
std::vector<Joiner> candidatesOf(const View& view, const std::vector<Participant>& participants,
                                 const std::vector<bool>& kept) {
  std::vector<Joiner> candidates;
  std::map<MemberId, size_t> indices;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (!kept[rank] && participants[rank].state != MemberState::kNotCalling) continue;
    for (const Joiner& joiner : participants[rank].checkIn->joiners) {
      if (view.rankOf(joiner.info.id) >= 0) continue;
      const auto [index, isNew] = indices.emplace(joiner.info.id, candidates.size());
      if (isNew) candidates.push_back(joiner);
      Joiner::State& state = candidates[index->second].state;
      state = std::max(state, joiner.state);
    }
  }
  std::ranges::stable_sort(candidates, &Joiner::precedes);
  return candidates;
}

// Returns the candidates that have room beside the survivors, or nullopt while one whose turn it is
// may still answer.
std::optional<std::vector<MemberInfo>> admit(const std::vector<Joiner>& candidates, int survivors,
                                             bool overdue) {
  std::vector<MemberInfo> admitted;
  for (const Joiner& joiner : candidates) {
    if (!joiner.terms.hasRoomBeside(survivors + static_cast<int>(admitted.size()))) continue;
    if (joiner.state == Joiner::State::kPolled && !overdue) return std::nullopt;
    if (joiner.state == Joiner::State::kAnswered) admitted.push_back(joiner.info);
  }
  return admitted;
}

// Survivors keep their order, and newcomers follow. With keepRanks, newcomers first fill the
// vacated ranks, lowest first.
View nextView(const View& view, const std::vector<bool>& kept,
              const std::vector<MemberInfo>& newcomers) {
  View next{view.epoch + 1, {}, view.config};
  auto newcomer = newcomers.begin();
  for (int rank = 0; rank < view.size(); ++rank) {
    if (kept[rank]) {
      next.members.push_back(view.members[rank]);
    } else if (view.config.keepRanks && newcomer != newcomers.end()) {
      next.members.push_back(*newcomer++);
    }
  }
  next.members.insert(next.members.end(), newcomer, newcomers.end());
  return next;
}

// Which ranks some caller cannot reach.
std::vector<bool> accusedByCallers(const std::vector<Participant>& participants) {
  std::vector<bool> accused(participants.size());
  for (const Participant& participant : participants) {
    if (participant.state != MemberState::kCalling) continue;
    for (const int other : participant.checkIn->unreachable) {
      if (other < std::ssize(accused)) accused[other] = true;
    }
  }
  return accused;
}

}  // namespace

bool isMajority(const std::vector<bool>& votes, const std::vector<bool>& voters) {
  int balance = 0;
  int tieBreak = 0;
  for (size_t rank = 0; rank < voters.size(); ++rank) {
    if (!voters[rank]) continue;
    balance += votes[rank] ? 1 : -1;
    if (tieBreak == 0) tieBreak = balance;
  }
  return (balance != 0 ? balance : tieBreak) > 0;
}

Selection select(const View& view, const std::vector<Participant>& participants, bool overdue,
                 bool graceOver) {
  using enum Selection::Decision;
  const int size = view.size();
  std::vector<bool> calling(size);
  std::vector<bool> notDead(size);
  bool broken = false;
  for (int rank = 0; rank < size; ++rank) {
    notDead[rank] = participants[rank].state != MemberState::kDead;
    calling[rank] = participants[rank].state == MemberState::kCalling;
    broken = broken || (calling[rank] && participants[rank].checkIn->broken);
  }

  const std::vector<bool> accused = accusedByCallers(participants);
  std::vector<int> expected;
  std::vector<int> silent;
  for (int rank = 0; rank < size; ++rank) {
    const MemberState state = participants[rank].state;
    const bool unknown = state == MemberState::kUnknown;
    // Trust the others' reports: the coordinator's own watch would need another heartbeat timeout.
    const bool presumedLost = accused[rank] || participants[rank].suspected;
    if (state == MemberState::kNotCalling || (unknown && !presumedLost)) expected.push_back(rank);
    if (state == MemberState::kSilent || unknown) silent.push_back(rank);
  }
  if (!expected.empty() && !overdue) {
    return {kWait, describeRanks(expected) + " did not call regroup()"};
  }
  // The callers may be the minority side of a partition. Give the majority time to propose first.
  if (!silent.empty() && !graceOver && !isMajority(calling, notDead)) {
    return {kWaitForSilent, concat("no majority: ", describeRanks(silent), " cannot be heard")};
  }

  resolveConflicts(participants, calling);
  const int survivors = static_cast<int>(std::ranges::count(calling, true));
  const auto newcomers = admit(candidatesOf(view, participants, calling), survivors, overdue);
  if (!newcomers) return {kWait, "a spare has not answered yet"};
  View next = nextView(view, calling, *newcomers);
  if (next.size() < view.config.minSize) {
    return {kWait, concat("too few members: ", next.size(), " remain and min_size is ",
                          view.config.minSize)};
  }
  if (!broken && next.members == view.members) return {kUnchanged};
  return {kPropose, {}, std::make_shared<const View>(std::move(next))};
}

}  // namespace multiworld
