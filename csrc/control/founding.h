#pragma once

// How the first view of a world comes about. Every other member dials rank 0 and applies; rank 0
// sends them all the view once each rank is there. An application lasts as long as its connection,
// so a member that dies or gives up while it waits is simply missing again.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "membership/view.h"

namespace multiworld::control {

enum class FoundingFrame : uint8_t {
  kApply,    // To rank 0: rank, size, Card.
  kRoster,   // From rank 0: the two lists of a Roster.
  kWelcome,  // From rank 0: the View.
  kReject,   // From rank 0: why this world cannot form.
  kBeat,     // From rank 0.
  kCount,
};

// Who is missing.
struct Roster {
  std::vector<int> neverCame;
  std::vector<int> cameAndWent;
};

// A member's claim, and what has come of it so far.
struct Founding {
  int rank = 0;
  int size = 0;
  Roster roster{};
  std::optional<View> view{};
  std::optional<std::string> refusal{};

  bool settled() const { return view || refusal; }
};

}  // namespace multiworld::control
