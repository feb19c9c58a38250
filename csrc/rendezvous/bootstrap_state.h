#pragma once

// The bootstrap protocol, which produces a world's first view. Every other member connects to the
// root (rank 0) and sends a join request. Once all ranks are present, the root sends each the view.
// A request lasts as long as its connection, so a member that dies or gives up while it waits
// counts as missing again.

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "membership/view.h"

namespace multiworld::rendezvous {

enum class BootstrapFrame : uint8_t {
  kJoinRequest,   // To the root: a JoinRequest and a MemberInfo.
  kMissingRanks,  // From the root: MissingRanks, and the label of each that came and went.
  kView,          // From the root: the View.
  kReject,        // From the root: why the world cannot form.
  kHeartbeat,     // From the root.
  kCheckPeers,    // From the root: members to dial (peer_check.h).
  kPeersChecked,  // To the root: the outcome.
  kUseHostName,   // From the root: why members that guessed their address must take their host's.
  kCount,
};

struct MissingRanks {
  std::vector<int> neverCame;
  std::vector<int> cameAndWent;
};

inline constexpr int kAnyRank = -1;

// The rank and settings that a member asks for. With kAnyRank, the member may also join a world
// that has already formed; a size of 0 then means that it never creates one.
struct JoinRequest {
  int rank = 0;
  int size = 0;
  std::optional<Arbiter> arbiter{};
  int minSize = 1;

  bool acceptsAnyRank() const { return rank == kAnyRank; }
  bool mayBeRoot() const { return acceptsAnyRank() ? size > 0 : rank == 0; }
};

// Ends a join that must start again on another local address (address_change.h). The message is a
// clause that says why.
struct AddressChange : std::runtime_error {
  AddressChange(std::string ip, const std::string& why)
      : std::runtime_error(why), ip(std::move(ip)) {}

  std::string ip;  // Empty for the address of this host's name.
};

// A join request and its outcome so far.
struct BootstrapState {
  JoinRequest request;
  WorldConfig config{};    // Used if this member becomes the root.
  MissingRanks missing{};  // As last reported by the root.
  std::optional<View> view{};
  std::optional<std::string> error{};
  std::optional<AddressChange> addressChange{};
  std::map<int, std::string> labels{};  // By rank. A rank that never came has none.
  bool checksPeers = false;             // Whether this member takes part in a PeerCheck.

  LabelOf labelOf() const {
    return [this](int rank) { return labels.contains(rank) ? labels.at(rank) : ""; };
  }
  bool isDone() const { return view || error || addressChange; }
};

}  // namespace multiworld::rendezvous
