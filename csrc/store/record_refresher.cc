// The lowest living rank of a world makes the check. When a store counts as lost depends on it:
//
//   a TCP store   at the next check, or after 12 s if its host vanishes or it freezes
//   a file        at the next check if it is deleted, emptied or unreadable, or locked for 12 s
//   etcd          after about 5 s without an answer, which is longer than an election
//   any other     when its compare_set raises. A HashStore is never checked

#include "store/record_refresher.h"

#include <algorithm>

#include "base/timing.h"

namespace multiworld::store {

Subscription RecordRefresher::add(const std::string& address, World world) {
  Group& group = groups_[address];
  if (!group.timer)
    group.timer = loop_.after(kRecordRefreshPeriod, [this, address] { checkNext(address); });
  const uint64_t id = nextId_++;
  group.worlds.emplace(id, std::move(world));
  return Subscription([this, address, id] {
    auto& worlds = groups_.at(address).worlds;
    worlds.erase(id);
    if (worlds.empty()) groups_.erase(address);
  });
}

bool RecordRefresher::anyExpectsLoss(const std::string& address) const {
  return std::ranges::any_of(groups_.at(address).worlds,
                             [](const auto& entry) { return entry.second.expectsLoss(); });
}

void RecordRefresher::checkNext(const std::string& address) {
  Group& group = groups_.at(address);
  group.timer = loop_.after(kRecordRefreshPeriod, [this, address] { checkNext(address); });
  const Done done = std::bind_front(&RecordRefresher::onChecked, this, address);
  auto world = group.worlds.lower_bound(group.next);
  for (size_t asked = 0; asked < group.worlds.size(); ++asked, ++world) {
    if (world == group.worlds.end()) world = group.worlds.begin();
    group.next = world->first + 1;
    if (group.urgent > 0) --group.urgent;
    if (world->second.check(done)) return;
  }
}

void RecordRefresher::onChecked(const std::string& address, RecordState state, bool isNews) {
  const auto found = groups_.find(address);
  if (found == groups_.end()) return;
  Group& group = found->second;
  if (isNews && state == RecordState::kUnreachable) {
    // A check of its own could cost each world a timeout.
    for (const auto& [id, world] : group.worlds) world.onUnreachable();
    group.urgent = 0;
  } else if (isNews) {
    group.urgent = group.worlds.size() - 1;
  }
  if (group.urgent > 0) checkNext(address);
}

}  // namespace multiworld::store
