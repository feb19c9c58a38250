#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace multiworld {

// Who has called collective `number`. A member whose collective times out starts one, because the
// peer it was waiting for may only have been waiting for someone else.
struct StragglerQuery {
  uint64_t number = 0;
  std::vector<uint8_t> present;  // One bit per rank.

  bool operator==(const StragglerQuery&) const = default;
};

// How many newcomers wait at one member. The report with the higher serial number is the later.
struct PendingJoins {
  int rank = 0;
  uint64_t serial = 0;
  uint32_t waiting = 0;

  bool operator==(const PendingJoins&) const = default;
};

// Facts about an epoch, as they pass from member to member.
struct GossipUpdate {
  std::optional<Failure> failure{};
  std::vector<int> departed{};
  std::optional<StragglerQuery> stragglerQuery{};
  std::vector<int> abstained{};  // They left without ever voting on the next view.
  std::vector<PendingJoins> pendingJoins{};
  bool inUse = false;  // Of the failure: it came of what a program did with the epoch.

  bool empty() const { return *this == GossipUpdate{}; }

  std::string encode() const;
  static GossipUpdate decode(std::string_view bytes, int size);
  bool operator==(const GossipUpdate&) const = default;
};

// What one member knows of its epoch. Facts only accumulate and each is passed on once, so a flood
// ends by itself, needs no agreement, and reaches everyone over any connected overlay.
class GossipState {
 public:
  GossipState(int rank, int size) : rank_(rank), departed_(size) {}

  // Records `news`, from a peer or from this member, and returns the part that was new. The first
  // failure is kept for good. `called` is how many collectives this member has called.
  GossipUpdate learn(const GossipUpdate& update, uint64_t called);

  // What this member has learned since the last call, to pass on.
  GossipUpdate takeUnsent();

  // All of it, for a new watcher.
  GossipUpdate everything() const;

  // The news that starts a roll call.
  GossipUpdate stragglerQueryFor(uint64_t number) const;

  // Those who have neither answered the roll call nor left.
  std::vector<int> absent() const;

  // The newcomers who wait at members not known to be gone.
  int waiting() const;

  const std::vector<bool>& departed() const { return departed_; }
  bool failedInUse() const { return inUse_; }

 private:
  bool answer(const StragglerQuery& call, uint64_t called);

  int rank_;
  std::optional<Failure> failure_;
  bool inUse_ = false;
  std::vector<bool> departed_;
  std::optional<StragglerQuery> stragglerQuery_;
  std::set<int> abstained_;
  std::map<int, PendingJoins> pendingJoins_;
  GossipUpdate unsent_;
};

}  // namespace multiworld
