#include "store/record_refresher.h"

#include "base/timing.h"

namespace multiworld::store {

Subscription RecordRefresher::add(const std::string& address, Publish publish) {
  Group& group = groups_[address];
  if (!group.timer)
    group.timer = loop_.after(kRecordRefreshPeriod, [this, address] { checkNext(address); });
  const uint64_t id = nextId_++;
  group.worlds.emplace(id, std::move(publish));
  return Subscription([this, address, id] {
    auto& worlds = groups_.at(address).worlds;
    worlds.erase(id);
    if (worlds.empty()) groups_.erase(address);
  });
}

void RecordRefresher::checkNext(const std::string& address) {
  Group& group = groups_.at(address);
  group.timer = loop_.after(kRecordRefreshPeriod, [this, address] { checkNext(address); });
  auto world = group.worlds.lower_bound(group.next);
  for (size_t asked = 0; asked < group.worlds.size(); ++asked, ++world) {
    if (world == group.worlds.end()) world = group.worlds.begin();
    group.next = world->first + 1;
    if (world->second([this, address] { restoreAll(address); })) return;
  }
}

void RecordRefresher::restoreAll(const std::string& address) {
  const auto group = groups_.find(address);
  if (group == groups_.end()) return;
  for (const auto& [id, publish] : group->second.worlds) publish({});
}

}  // namespace multiworld::store
