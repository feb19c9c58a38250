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

Matcher::Match Matcher::post(const MessagePtr& receive) {
  const int tag = receive->tag;
  auto found = oldest(unexpected_, tag, receive->peer);
  if (receive->peer == kAnySource) {
    for (auto first = unexpected_.lower_bound({tag, 0, 0});
         first != unexpected_.end() && tagOf(first) == tag;
         first = unexpected_.lower_bound({tag, sourceOf(first) + 1, 0})) {
      found = older(unexpected_, found, first);
    }
  }
  if (found == unexpected_.end()) {
    receives_.emplace(std::tuple(tag, receive->peer, nextSequence_++), receive);
    return {};
  }
  const int source = sourceOf(found);
  return {source, std::move(unexpected_.extract(found).mapped())};
}

MessagePtr Matcher::match(int source, int tag) {
  const auto found =
      older(receives_, oldest(receives_, tag, source), oldest(receives_, tag, kAnySource));
  return found == receives_.end() ? nullptr : std::move(receives_.extract(found).mapped());
}

void Matcher::addUnexpected(int source, std::shared_ptr<UnexpectedMessage> unexpected) {
  const int tag = unexpected->frame.tag;
  unexpected_.emplace(std::tuple(tag, source, nextSequence_++), std::move(unexpected));
}

bool Matcher::cancel(const Message& receive) {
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
  for (auto entry = unexpected_.lower_bound({tag, 0, 0});
       entry != unexpected_.end() && tagOf(entry) == tag; ++entry) {
    sources.push_back(sourceOf(entry));
  }
  return sources;
}

}  // namespace multiworld::transport
