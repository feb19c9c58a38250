#pragma once

#include <string>

#include "base/clock.h"

namespace multiworld {

inline constexpr size_t kLongestName = 255;
inline constexpr size_t kLongestNote = 256;

struct Options {
  std::string name;
  int rank = 0;
  int size = 1;
  std::string ip = "127.0.0.1";  // The one address to listen on and to advertise.
  bool sharedMemory = true;
  Duration timeout = kForever;  // For one operation.
  Duration joinTimeout = std::chrono::seconds(300);
  Duration heartbeatTimeout = std::chrono::seconds(5);
  std::string secret{};
  std::string note{};  // Shown to the other members, in this member's Card.

  // Throws std::invalid_argument.
  void validate() const;
};

}  // namespace multiworld
