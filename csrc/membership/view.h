#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"

namespace multiworld {

inline constexpr int kMaxMembers = 65536;

// Drawn at random for each join, so a restarted process is a newcomer.
using MemberId = uint64_t;

// Who a member is and how to reach it.
struct MemberInfo {
  MemberId id = 0;
  uint64_t process = 0;  // Random; also names the process's Unix socket.
  uint64_t host = 0;
  std::string ip{};
  uint16_t port = 0;
  bool sharesMemory = false;
  std::string metadata{};  // For the layers above; the core does not read it.

  void write(Writer& out) const;
  static MemberInfo read(Reader& in);
  bool operator==(const MemberInfo&) const = default;
};

// What picks one proposal per epoch. The numbers are part of the wire and store formats.
enum class Arbiter : uint8_t { kStore, kMajority, kCount };

std::string_view nameOf(Arbiter arbiter);

// What is fixed when a world is founded. A second arbiter, even as a fallback, could pick a second
// view.
struct WorldConfig {
  uint64_t generation = 0;  // Tells this world from others of the same name.
  Arbiter arbiter{};
  int minSize = 1;

  bool operator==(const WorldConfig&) const = default;
};

// One epoch's membership, by rank. It never changes.
struct View {
  uint64_t epoch = 0;
  std::vector<MemberInfo> members;
  WorldConfig config{};

  int size() const { return static_cast<int>(members.size()); }

  // -1 for a stranger.
  int rankOf(MemberId id) const;

  void write(Writer& out) const;
  static View read(Reader& in);
  bool operator==(const View&) const = default;
};

using ViewPtr = std::shared_ptr<const View>;

// Reads a list of ranks. Throws ProtocolError unless all lie in a world of `size`.
std::vector<int> readRanks(Reader& in, int size);

}  // namespace multiworld
