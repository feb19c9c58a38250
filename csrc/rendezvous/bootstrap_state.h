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

#include "base/clock.h"
#include "membership/view.h"

namespace multiworld::rendezvous {

enum class BootstrapFrame : uint8_t {
  kJoinRequest,   // To the root: a JoinRequest, a MemberInfo and StatedSettings.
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

// The settings on which members must agree if they state them. One that states none takes the
// world's, so that a script without spares can share a world with one that has some.
struct StatedSettings {
  int maxSize = 0;  // 0 if it is not stated.
  std::optional<bool> keepRanks{};

  // Returns an error clause if this contradicts the settings of `world`, or else an empty string.
  std::string conflictWith(const StatedSettings& world) const;
  std::string conflictWith(const WorldConfig& world) const;

  // Takes from `other` what this does not state.
  void merge(const StatedSettings& other);

  void write(Writer& out) const;
  static StatedSettings read(Reader& in);
};

// The rank and settings that a member asks for. With kAnyRank, the member may also join a world
// that has already formed; a size of 0 then means that it never creates one.
struct JoinRequest {
  int rank = 0;
  int size = 0;
  std::optional<Arbiter> arbiter{};
  int minSize = 1;
  StatedSettings stated{};
  // As the root, the member founds the world below `size` once nobody has come for this long.
  Duration settle = kForever;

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
