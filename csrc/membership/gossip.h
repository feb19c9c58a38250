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

// Collects the ranks that have called collective `number`. A member starts a query when its
// collective times out, because the peer that it waits for may itself be waiting for the straggler.
struct StragglerQuery {
  uint64_t number = 0;
  std::vector<uint8_t> present;  // One bit per rank.

  bool operator==(const StragglerQuery&) const = default;
};

// How many newcomers have asked member `rank` to admit them. The highest version is the latest.
struct PendingJoins {
  int rank = 0;
  uint64_t version = 0;
  uint32_t waiting = 0;  // Those that no max_size binds. Each of them asks only one member.
  // The JoinTerms::maxSize of each of the others, in order. They all ask the same members.
  std::vector<int> maxSizes{};

  bool operator==(const PendingJoins&) const = default;
};

// What the program of member `rank` is doing (stall_detector.h). The highest version is the latest.
struct Activity {
  // The values are part of the wire protocol.
  enum class State : uint8_t { kPaused, kRunning, kRegrouping, kCount };

  int rank = 0;
  uint64_t version = 0;
  uint64_t called = 0;  // The number of collectives that it has called.
  State state = State::kPaused;

  bool operator==(const Activity&) const = default;
};

// Facts about one epoch, in the form that members send each other.
struct GossipUpdate {
  std::optional<Failure> failure{};
  std::vector<int> departed{};  // The ranks that left in good order.
  std::optional<StragglerQuery> stragglerQuery{};
  std::vector<int> abstained{};  // The ranks that left without voting on the next view (paxos.h).
  std::vector<PendingJoins> pendingJoins{};
  // Whether `failure` arose while a program was using the epoch, rather than during its start.
  bool inUse = false;
  std::vector<Activity> activities{};
  std::vector<int> excluded{};  // The ranks that the next view leaves out without waiting for them.

  bool empty() const { return *this == GossipUpdate{}; }

  std::string encode() const;
  static GossipUpdate decode(std::string_view bytes, int size);
  bool operator==(const GossipUpdate&) const = default;
};

// What one member knows about its epoch. Facts only accumulate, and each is forwarded once. So
// flooding needs no agreement, ends by itself, and reaches every member of a connected overlay.
class GossipState {
 public:
  GossipState(int rank, int size) : rank_(rank), departed_(size) {}

  // Merges an update, from a peer or from this member, and returns the part that was new. The first
  // failure wins. `called` is the number of collectives that this member has called.
  GossipUpdate merge(const GossipUpdate& update, uint64_t called);

  // Returns the facts that were merged since the last call, for forwarding.
  GossipUpdate takeUnsent();

  // Returns all known facts, for a new watcher.
  GossipUpdate snapshot() const;

  GossipUpdate newStragglerQuery(uint64_t number) const;

  // The ranks that have neither confirmed the queried collective nor left.
  std::vector<int> stragglers() const;

  // The number of newcomers that wait for admission at members that are neither lost nor gone.
  // Only those count for which there is room once the lost and the gone members are dropped.
  int waiting() const;

  // The activity of every other member that is not known to be gone. One that has reported none
  // counts as paused.
  std::vector<Activity> activities() const;

  const std::vector<bool>& departed() const { return departed_; }
  const std::set<int>& excluded() const { return excluded_; }
  bool failedInUse() const { return inUse_; }

 private:
  void mergeStalls(const GossipUpdate& update, GossipUpdate& fresh);
  bool mergeQuery(const StragglerQuery& query, uint64_t called);

  int rank_;
  std::optional<Failure> failure_;
  bool inUse_ = false;
  std::vector<bool> departed_;
  std::optional<StragglerQuery> stragglerQuery_;
  std::set<int> abstained_;
  std::map<int, PendingJoins> pendingJoins_;
  std::map<int, Activity> activities_;
  std::set<int> excluded_;
  GossipUpdate unsent_;
};

}  // namespace multiworld
