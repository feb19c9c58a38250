#pragma once

// A label is a member's name in errors and logs. Messages name members by rank, and end with the
// labels of those ranks:
//
//   rank 0 called barrier but rank 2 called broadcast [rank 0 is 'a:71', rank 2 is 'b:58']
//
// The labels stand apart because programs match the text before them.

#include <functional>
#include <string>
#include <string_view>

namespace multiworld {

inline constexpr size_t kMaxLabelSize = 128;

// Whether `text` is printable UTF-8 of at most kMaxLabelSize bytes.
bool isValidLabel(std::string_view text);

// Returns the label of a rank, or an empty string if it is not known.
using LabelOf = std::function<std::string(int rank)>;

// Returns the ending for `text`, such as " [rank 2 is 'b:58']", or an empty string if `text` names
// no rank with a known label. It finds "rank 2" and the lists of describeRanks().
//
// `text` may quote another world's message, whose ranks mean other members. So a rank that has a
// label in `text` gets no second one, unless `text` begins with that rank.
std::string labelsFor(std::string_view text, const LabelOf& labelOf, std::string_view verb = "is");

inline std::string withLabels(const std::string& text, const LabelOf& labelOf) {
  return text + labelsFor(text, labelOf);
}

}  // namespace multiworld
