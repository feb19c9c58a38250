#pragma once

#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace multiworld {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Makes untrusted text safe to display. Control characters and invalid UTF-8 become \xNN, and the
// result is truncated after `limit` bytes.
std::string printable(std::string_view text, size_t limit = 1024);

// Returns printable(text) in single quotes.
std::string quote(std::string_view text);

// Returns "rank 2" or "ranks 1, 4 and 7". A long list ends with a count of the omitted ranks.
std::string describeRanks(std::span<const int> ranks);

}  // namespace multiworld
