#include "membership/gossip.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/wire.h"
#include "membership/view.h"

namespace multiworld {
namespace {

size_t bitmapBytes(size_t bits) {
  return (bits + 7) / 8;
}

}  // namespace

std::string GossipUpdate::encode() const {
  Writer out;
  out.put(failure.has_value());
  if (failure) out.put(failure->cause, failure->ranks, failure->detail, inUse);
  out.put(departed, stragglerQuery.has_value());
  if (stragglerQuery) out.put(stragglerQuery->number, stragglerQuery->present);
  out.put(abstained, static_cast<uint32_t>(pendingJoins.size()));
  for (const PendingJoins& joins : pendingJoins) {
    out.put(joins.rank, joins.version, joins.waiting, joins.maxSizes);
  }
  if (activities.empty() && excluded.empty()) return out.take();  // Most worlds never have these.
  out.put(excluded, static_cast<uint32_t>(activities.size()));
  for (const Activity& each : activities) out.put(each.rank, each.version, each.called, each.state);
  return out.take();
}

GossipUpdate GossipUpdate::decode(std::string_view bytes, int size) {
  constexpr size_t kMaxDetailSize = 4096;
  Reader in(bytes);
  GossipUpdate update;
  if (in.get<bool>()) {
    update.failure = Failure{in.get<Cause>(), readRanks(in, size),
                             printable(in.get<std::string>(), kMaxDetailSize)};
    update.inUse = in.get<bool>();
  }
  update.departed = readRanks(in, size);
  if (in.get<bool>()) {
    StragglerQuery& query = update.stragglerQuery.emplace(StragglerQuery{});
    in.into(query.number, query.present);
    if (query.present.size() != bitmapBytes(size))
      throw ProtocolError("a straggler query has a bad size");
  }
  update.abstained = readRanks(in, size);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    PendingJoins& joins = update.pendingJoins.emplace_back();
    in.into(joins.rank, joins.version, joins.waiting, joins.maxSizes);
    if (joins.rank < 0 || joins.rank >= size || joins.waiting > kMaxMembers) {
      throw ProtocolError("a count of newcomers is impossible");
    }
  }
  if (in.empty()) return update;
  update.excluded = readRanks(in, size);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    Activity& each = update.activities.emplace_back();
    in.into(each.rank, each.version, each.called, each.state);
    if (each.rank < 0 || each.rank >= size) throw ProtocolError("an activity has a bad rank");
  }
  return update;
}

GossipUpdate GossipState::merge(const GossipUpdate& update, uint64_t called) {
  GossipUpdate fresh;
  for (const int rank : update.departed) {
    if (departed_[rank]) continue;
    departed_[rank] = true;
    fresh.departed.push_back(rank);
    unsent_.departed.push_back(rank);
  }
  for (const int rank : update.abstained) {
    if (!abstained_.insert(rank).second) continue;
    fresh.abstained.push_back(rank);
    unsent_.abstained.push_back(rank);
  }
  for (const PendingJoins& joins : update.pendingJoins) {
    if (joins.version <= pendingJoins_[joins.rank].version) continue;
    fresh.pendingJoins.push_back(pendingJoins_[joins.rank] = joins);
    unsent_.pendingJoins.push_back(joins);
  }
  if (update.failure && !failure_) {
    fresh.failure = unsent_.failure = failure_ = update.failure;
    unsent_.inUse = inUse_ = update.inUse;
  }
  if (update.stragglerQuery && !failure_ && mergeQuery(*update.stragglerQuery, called)) {
    fresh.stragglerQuery = unsent_.stragglerQuery = stragglerQuery_;
  }
  mergeStalls(update, fresh);
  return fresh;
}

void GossipState::mergeStalls(const GossipUpdate& update, GossipUpdate& fresh) {
  for (const Activity& each : update.activities) {
    const auto known = activities_.find(each.rank);
    if (known != activities_.end() && each.version <= known->second.version) continue;
    fresh.activities.push_back(activities_[each.rank] = each);
    unsent_.activities.push_back(each);
  }
  for (const int rank : update.excluded) {
    if (!excluded_.insert(rank).second) continue;
    fresh.excluded.push_back(rank);
    unsent_.excluded.push_back(rank);
  }
}

// Adds this member's answer, and returns whether the query changed. Queries for different
// collectives merge into one for the earliest, since calling a later one implies calling that one.
bool GossipState::mergeQuery(const StragglerQuery& query, uint64_t called) {
  StragglerQuery merged = stragglerQuery_.value_or(query);
  merged.number = std::min(merged.number, query.number);
  for (size_t i = 0; i < merged.present.size(); ++i) merged.present[i] |= query.present[i];
  if (called >= merged.number) merged.present[rank_ / 8] |= 1U << rank_ % 8;
  return std::exchange(stragglerQuery_, merged) != merged;
}

GossipUpdate GossipState::takeUnsent() {
  return std::exchange(unsent_, {});
}

GossipUpdate GossipState::snapshot() const {
  GossipUpdate update{.failure = failure_, .stragglerQuery = stragglerQuery_, .inUse = inUse_};
  update.excluded.assign(excluded_.begin(), excluded_.end());
  for (const auto& [rank, each] : activities_) update.activities.push_back(each);
  update.abstained.assign(abstained_.begin(), abstained_.end());
  for (const auto& [rank, joins] : pendingJoins_) update.pendingJoins.push_back(joins);
  for (int rank = 0; std::cmp_less(rank, departed_.size()); ++rank) {
    if (departed_[rank]) update.departed.push_back(rank);
  }
  return update;
}

GossipUpdate GossipState::newStragglerQuery(uint64_t number) const {
  const std::vector<uint8_t> nobody(bitmapBytes(departed_.size()));
  return {.stragglerQuery = StragglerQuery{number, nobody}};
}

int GossipState::waiting() const {
  const auto isGone = [this](int rank) {
    return departed_[rank] || (failure_ && failure_->isLossOf(rank));
  };
  int64_t unbound = 0;
  for (const auto& [rank, joins] : pendingJoins_) unbound += isGone(rank) ? 0 : joins.waiting;
  int64_t mostBound = 0;
  for (const auto& [rank, joins] : pendingJoins_) {
    if (joins.maxSizes.empty() || isGone(rank)) continue;
    int64_t size = unbound;
    for (int other = 0; std::cmp_less(other, departed_.size()); ++other)
      size += isGone(other) ? 0 : 1;
    int64_t bound = 0;
    for (const int maxSize : joins.maxSizes) bound += size + bound < maxSize ? 1 : 0;
    mostBound = std::max(mostBound, bound);
  }
  return static_cast<int>(std::min<int64_t>(unbound + mostBound, kMaxMembers));
}

std::vector<Activity> GossipState::activities() const {
  std::vector<Activity> others;
  for (int rank = 0; std::cmp_less(rank, departed_.size()); ++rank) {
    const bool lost = failure_ && failure_->isLossOf(rank);
    if (rank == rank_ || lost || departed_[rank] || excluded_.contains(rank)) continue;
    const auto known = activities_.find(rank);
    others.push_back(known == activities_.end() ? Activity{rank} : known->second);
  }
  return others;
}

std::vector<int> GossipState::stragglers() const {
  std::vector<int> ranks;
  for (int rank = 0; stragglerQuery_ && std::cmp_less(rank, departed_.size()); ++rank) {
    const bool present = (stragglerQuery_->present[rank / 8] >> rank % 8 & 1) != 0;
    if (!present && !departed_[rank]) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace multiworld
