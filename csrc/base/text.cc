#include "base/text.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace multiworld {
namespace {

// The length in bytes of the first UTF-8 character of `text`, or 0 if it is invalid or unprintable.
size_t characterLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;

  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t point = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    point = point << 6 | (next & 0x3f);
  }
  constexpr uint32_t kLowest[] = {0, 0, 0xa0, 0x800, 0x10000};  // Rejects C1 and overlong forms.
  const bool surrogate = point >= 0xd800 && point < 0xe000;
  // Line separators and bidirectional controls could forge or reorder a log line.
  const bool layout = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
  return point >= kLowest[length] && point <= 0x10ffff && !surrogate && !layout ? length : 0;
}

}  // namespace

std::string printable(std::string_view text, size_t limit) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  while (!text.empty() && shown.size() < limit) {
    const size_t length = characterLength(text);
    if (length > 0) {
      shown += text.substr(0, length);
    } else {
      const auto byte = static_cast<uint8_t>(text[0]);
      shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return text.empty() ? shown : shown + "...";
}

std::string quote(std::string_view text) {
  return "'" + printable(text) + "'";
}

std::string describeRanks(std::span<const int> ranks) {
  constexpr size_t kMaxShown = 16;
  if (ranks.empty()) return "no rank";
  const size_t shown = std::min(ranks.size(), kMaxShown);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < shown; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(ranks[i]);
  }
  return shown == ranks.size() ? text : concat(text, " and ", ranks.size() - shown, " more");
}

}  // namespace multiworld
