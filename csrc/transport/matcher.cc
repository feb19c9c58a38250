#include "transport/matcher.h"

#include <algorithm>

namespace multiworld::transport {
namespace {

int tagOf(const auto& entry) {
  return std::get<0>(entry->first);
}

int sourceOf(const auto& entry) {
  return std::get<1>(entry->first);
}

auto oldest(auto& table, int tag, int source) {
  const auto entry = table.lower_bound({tag, source, 0});
  const bool found = entry != table.end() && tagOf(entry) == tag && sourceOf(entry) == source;
  return found ? entry : table.end();
}

auto older(auto& table, auto left, auto right) {
  if (left == table.end() || right == table.end()) return left == table.end() ? right : left;
  return std::get<2>(left->first) < std::get<2>(right->first) ? left : right;
}

}  // namespace

Matcher::Early Matcher::post(const MessagePtr& receive) {
  const int tag = receive->tag;
  auto found = oldest(parcels_, tag, receive->peer);
  if (receive->peer == kAnySource) {
    for (auto first = parcels_.lower_bound({tag, 0, 0});
         first != parcels_.end() && tagOf(first) == tag;
         first = parcels_.lower_bound({tag, sourceOf(first) + 1, 0})) {
      found = older(parcels_, found, first);
    }
  }
  if (found == parcels_.end()) {
    receives_.emplace(std::tuple(tag, receive->peer, age_++), receive);
    return {};
  }
  const int source = sourceOf(found);
  return {source, std::move(parcels_.extract(found).mapped())};
}

MessagePtr Matcher::match(int source, int tag) {
  const auto found =
      older(receives_, oldest(receives_, tag, source), oldest(receives_, tag, kAnySource));
  return found == receives_.end() ? nullptr : std::move(receives_.extract(found).mapped());
}

void Matcher::keep(int source, std::shared_ptr<UnexpectedMessage> parcel) {
  const int tag = parcel->frame.tag;
  parcels_.emplace(std::tuple(tag, source, age_++), std::move(parcel));
}

bool Matcher::withdraw(const Message& receive) {
  return std::erase_if(receives_, [&receive](const auto& entry) {
           return entry.second.get() == &receive;
         }) > 0;
}

bool Matcher::awaits(int source) const {
  return std::ranges::any_of(receives_,
                             [source](const auto& entry) { return entry.second->peer == source; });
}

std::vector<int> Matcher::sourcesOf(int tag) const {
  std::vector<int> sources;
  for (auto entry = parcels_.lower_bound({tag, 0, 0});
       entry != parcels_.end() && tagOf(entry) == tag; ++entry) {
    sources.push_back(sourceOf(entry));
  }
  return sources;
}

}  // namespace multiworld::transport
