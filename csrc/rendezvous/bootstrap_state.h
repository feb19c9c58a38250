#pragma once

// How the first view of a world comes about. Every other member dials rank 0 and applies; rank 0
// sends them all the view once each rank is there. An application lasts as long as its connection,
// so a member that dies or gives up while it waits is simply missing again.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "membership/view.h"

namespace multiworld::rendezvous {

enum class BootstrapFrame : uint8_t {
  kApply,         // To rank 0: a JoinRequest and a MemberInfo.
  kMissingRanks,  // From rank 0: the two lists of a MissingRanks.
  kWelcome,       // From rank 0: the View.
  kReject,        // From rank 0: why this world cannot form.
  kHeartbeat,     // From rank 0.
  kCount,
};

// Who is missing.
struct MissingRanks {
  std::vector<int> neverCame;
  std::vector<int> cameAndWent;
};

inline constexpr int kAnyRank = -1;

// The place that a member asks for. With kAnyRank it also joins a world that has formed, and a size
// of 0 then means that it does not found one.
struct JoinRequest {
  int rank = 0;
  int size = 0;
  std::optional<Arbiter> arbiter{};
  int minSize = 1;

  bool isOpen() const { return rank == kAnyRank; }
  bool mayFound() const { return isOpen() ? size > 0 : rank == 0; }
};

// A claim, and what has come of it so far.
struct BootstrapState {
  JoinRequest request;
  WorldConfig config{};   // Of the world that this member would found.
  MissingRanks roster{};  // As the founder last told it.
  std::optional<View> view{};
  std::optional<std::string> refusal{};

  bool settled() const { return view || refusal; }
};

}  // namespace multiworld::rendezvous
