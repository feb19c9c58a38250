#include "base/labels.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>
#include <vector>

#include "base/text.h"

namespace multiworld {
namespace {

bool isWordCharacter(char each) {
  return each == '_' || (each >= '0' && each <= '9') || (each >= 'a' && each <= 'z') ||
         (each >= 'A' && each <= 'Z');
}

// Removes `prefix` and the number that follows it from the front of `text`, if both are there.
std::optional<int> takeNumber(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  const std::string_view digits = text.substr(prefix.size());
  int number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  const std::string_view rest = digits.substr(end - digits.data());
  if (error != std::errc() || rest.starts_with(" more")) return std::nullopt;
  text = rest;
  return number;
}

// Removes "rank 2" or "ranks 1, 4 and 7" from the front of `text`, and returns the numbers.
std::vector<int> takeRanks(std::string_view& text) {
  for (const std::string_view word : {"rank ", "Rank "}) {
    if (const auto rank = takeNumber(text, word)) return {*rank};
  }
  std::optional<int> next = takeNumber(text, "ranks ");
  if (!next) next = takeNumber(text, "Ranks ");
  if (!next) return {};
  std::vector<int> ranks;
  for (; next; next = takeNumber(text, ", ")) ranks.push_back(*next);
  if (const auto last = takeNumber(text, " and ")) ranks.push_back(*last);
  return ranks;
}

// The ranks that `text` names and that need a label, in order, and perhaps more than once.
std::vector<int> findUnlabelled(std::string_view text) {
  constexpr std::string_view kLabelStart = " is '";
  std::vector<int> ranks = takeRanks(text);
  std::vector<int> later;
  std::set<int> labelled;
  for (bool insideWord = false; !text.empty();) {
    const std::vector<int> found = insideWord ? std::vector<int>() : takeRanks(text);
    if (found.empty()) {
      insideWord = isWordCharacter(text.front());
      text.remove_prefix(1);
    } else if (text.starts_with(kLabelStart)) {
      labelled.insert(found.front());
      text.remove_prefix(std::min(text.find('\'', kLabelStart.size()), text.size()));
    } else {
      later.insert(later.end(), found.begin(), found.end());
    }
  }
  for (const int rank : later) {
    if (!labelled.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

bool isValidLabel(std::string_view text) {
  return text.size() <= kMaxLabelSize && printable(text) == text;
}

std::string labelsFor(std::string_view text, const LabelOf& labelOf, std::string_view verb) {
  std::string list;
  std::set<int> seen;
  for (const int rank : findUnlabelled(text)) {
    const std::string label = seen.insert(rank).second ? labelOf(rank) : "";
    if (label.empty()) continue;
    const std::string entry = concat("rank ", rank, " ", verb, " ", quote(label));
    if (text.find(entry) == std::string_view::npos) list += (list.empty() ? "" : ", ") + entry;
  }
  return list.empty() ? "" : " [" + list + "]";
}

}  // namespace multiworld
