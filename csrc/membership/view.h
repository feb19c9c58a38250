#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/wire.h"

namespace multiworld {

inline constexpr int kMaxMembers = 65536;

// Drawn at random for each join, so a restarted process is a newcomer.
using MemberId = uint64_t;

// Who a member is and how to reach it.
struct Card {
  MemberId id = 0;
  uint64_t process = 0;  // Random; also names the process's Unix socket.
  uint64_t host = 0;
  std::string ip;
  uint16_t port = 0;
  bool sharesMemory = false;
  std::string note;  // For the layers above; the core does not read it.

  void write(Writer& out) const;
  static Card read(Reader& in);
  bool operator==(const Card&) const = default;
};

// One epoch's membership, by rank. It never changes.
struct View {
  uint64_t epoch = 0;
  std::vector<Card> members;

  int size() const { return static_cast<int>(members.size()); }

  // -1 for a stranger.
  int rankOf(MemberId id) const;

  void write(Writer& out) const;
  static View read(Reader& in);
  bool operator==(const View&) const = default;
};

// Reads a list of ranks. Throws ProtocolError unless all lie in a world of `size`.
std::vector<int> readRanks(Reader& in, int size);

}  // namespace multiworld
