#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/labels.h"
#include "base/wire.h"

namespace multiworld {

inline constexpr int kMaxMembers = 65536;

// A member's id is drawn at random for each join, so a restarted process counts as a newcomer.
using MemberId = uint64_t;

// Who a member is and how to reach it.
struct MemberInfo {
  MemberId id = 0;
  uint64_t process = 0;  // A random id, which also names the process's Unix socket.
  uint64_t host = 0;
  std::string ip{};
  uint16_t port = 0;
  bool sharesMemory = false;
  std::string metadata{};  // Opaque to the core, which carries it for the layers above.

  // For people. Both texts pass isValidLabel(). All three are empty in a record without a tail.
  std::string label{};
  std::string hostName{};
  uint32_t pid = 0;

  // The wire format. A new field also needs a place in the tail of store::WorldRecord.
  void write(Writer& out) const;
  static MemberInfo read(Reader& in);
  bool operator==(const MemberInfo&) const = default;
};

// The consensus mechanism that picks one next view per epoch: a compare-and-set on the store, or
// Paxos among the members. The numbers are part of the wire and store formats.
enum class Arbiter : uint8_t { kStore, kMajority, kCount };

std::string_view nameOf(Arbiter arbiter);

// The settings that are fixed when a world is created. The arbiter is one of them because a second
// arbiter, even as a fallback, could pick a second view for the same epoch.
struct WorldConfig {
  uint64_t generation = 0;  // Distinguishes this world from others of the same name.
  Arbiter arbiter{};
  int minSize = 1;
  int maxSize = 0;         // Newcomers beyond it wait as spares (joiners.h). 0: there is none.
  bool keepRanks = false;  // Newcomers take the ranks that a regroup vacates.

  bool hasMaxSize() const { return maxSize > 0; }

  bool operator==(const WorldConfig&) const = default;
};

// The immutable membership of one epoch. A member's rank is its index in `members`.
struct View {
  uint64_t epoch = 0;
  std::vector<MemberInfo> members;
  WorldConfig config{};

  int size() const { return static_cast<int>(members.size()); }

  // Returns -1 if `id` is not a member.
  int rankOf(MemberId id) const;

  // The result refers to this view.
  LabelOf labelOf() const;

  // Appends the labels of the ranks that `text` names (base/labels.h).
  std::string withLabels(const std::string& text) const;

  // The wire format. A new field also needs a place in the tail of store::WorldRecord.
  void write(Writer& out) const;
  static View read(Reader& in);
  bool operator==(const View&) const = default;
};

using ViewPtr = std::shared_ptr<const View>;

// Reads a label or a host name. Throws ProtocolError unless it passes isValidLabel().
std::string readLabel(Reader& in);

// Reads a WorldConfig::maxSize. Throws ProtocolError unless it allows `size` members.
int readMaxSize(Reader& in, int size);

// Reads a list of ranks. Throws ProtocolError unless all lie in a world of `size`.
std::vector<int> readRanks(Reader& in, int size);

}  // namespace multiworld
