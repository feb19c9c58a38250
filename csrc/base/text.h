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

// Makes text from a user or a peer safe to show: control characters and bytes that are not UTF-8
// become \xNN, and whatever exceeds `limit` bytes is cut. Printable text passes unchanged.
std::string printable(std::string_view text, size_t limit = 1024);

// printable(), in quotes.
std::string quote(std::string_view text);

// "rank 2", "ranks 1, 4 and 7", or the first few and a count.
std::string describeRanks(std::span<const int> ranks);

}  // namespace multiworld
