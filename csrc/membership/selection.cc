#include "membership/selection.h"

#include <algorithm>
#include <map>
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

// Survivors keep their order. They are followed by the newcomers that were reported by a survivor,
// or by a member that is left out only because it has not called regroup().
View nextView(const View& view, const std::vector<Participant>& participants,
              const std::vector<bool>& kept) {
  View next{view.epoch + 1, {}, view.config};
  for (int rank = 0; rank < view.size(); ++rank) {
    if (kept[rank]) next.members.push_back(view.members[rank]);
  }
  for (int rank = 0; rank < view.size(); ++rank) {
    if (!kept[rank] && participants[rank].state != MemberState::kNotCalling) continue;
    for (const MemberInfo& joiner : participants[rank].checkIn->joiners) {
      const bool isNew = view.rankOf(joiner.id) < 0 && next.rankOf(joiner.id) < 0;
      if (isNew && next.size() < kMaxMembers) next.members.push_back(joiner);
    }
  }
  return next;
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
  std::vector<bool> accused(size);
  bool broken = false;
  for (int rank = 0; rank < size; ++rank) {
    notDead[rank] = participants[rank].state != MemberState::kDead;
    calling[rank] = participants[rank].state == MemberState::kCalling;
    if (!calling[rank]) continue;
    broken = broken || participants[rank].checkIn->broken;
    for (const int other : participants[rank].checkIn->unreachable) {
      if (other < size) accused[other] = true;
    }
  }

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
  View next = nextView(view, participants, calling);
  if (next.size() < view.config.minSize) {
    return {kWait, concat("too few members: ", next.size(), " remain and min_size is ",
                          view.config.minSize)};
  }
  if (!broken && next.members == view.members) return {kUnchanged};
  return {kPropose, {}, std::make_shared<const View>(std::move(next))};
}

}  // namespace multiworld
