#include "store/record_refresher.h"

#include "base/timing.h"

namespace multiworld::store {

Subscription RecordRefresher::add(const std::string& address, Announce announce) {
  Round& round = rounds_[address];
  if (!round.timer)
    round.timer = loop_.after(kRecordRefreshPeriod, [this, address] { visit(address); });
  const uint64_t id = nextId_++;
  round.worlds.emplace(id, std::move(announce));
  return Subscription([this, address, id] {
    auto& worlds = rounds_.at(address).worlds;
    worlds.erase(id);
    if (worlds.empty()) rounds_.erase(address);
  });
}

void RecordRefresher::visit(const std::string& address) {
  Round& round = rounds_.at(address);
  round.timer = loop_.after(kRecordRefreshPeriod, [this, address] { visit(address); });
  auto world = round.worlds.lower_bound(round.next);
  for (size_t asked = 0; asked < round.worlds.size(); ++asked, ++world) {
    if (world == round.worlds.end()) world = round.worlds.begin();
    round.next = world->first + 1;
    if (world->second([this, address] { restore(address); })) return;
  }
}

void RecordRefresher::restore(const std::string& address) {
  const auto round = rounds_.find(address);
  if (round == rounds_.end()) return;
  for (const auto& [id, announce] : round->second.worlds) announce({});
}

}  // namespace multiworld::store
