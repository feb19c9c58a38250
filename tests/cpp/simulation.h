#pragma once

// A deterministic simulation of real MembershipNodes. The clock, network, store and programs are
// simulated, and the same seed gives the same run.
//
// The network guarantees only the order of messages between two nodes. The report of a node's loss
// may overtake its messages, and messages on a cut path are dropped.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "base/timing.h"
#include "membership/membership_node.h"

namespace multiworld::simulation {

inline constexpr Duration kHeartbeatTimeout = 1s;

inline constexpr Time kStart{1000s};

inline bool tracing = false;

// Planted bugs that the safety checks must catch. Each feeds false input to the real code.
enum class Bug : uint8_t {
  kNone,
  kDeadAbstain,      // A dead member is reported as having abstained, which shrinks the quorum.
  kAcceptorsForget,  // A promise omits the view that its sender has accepted.
  kStoreDoesNotCompare,
  kProposersForget,   // A proposal that the store took before it failed is reported as never sent.
  kProposersAbstain,  // A member that leaves abstains, though the store may have taken its
                      // proposal.
  kRestoreWithoutClaim,        // A confirmed record is written to any key that lacks it.
  kRestoreWithoutSecondRound,  // The record follows the claim at once, unconfirmed.
};

struct Cost {
  uint64_t messages = 0;  // Sent.
  uint64_t watches = 0;   // Opened.
  uint64_t storeCalls = 0;
};

class Simulation {
 public:
  struct Node {
    explicit Node(MemberId id, JoinTerms terms = {})
        : info{.id = id}, terms(terms), protocol(info, kHeartbeatTimeout, terms) {}

    const MemberInfo info;
    const JoinTerms terms;
    MembershipNode protocol;
    bool alive = true;
    bool hung = false;  // Its program never calls regroup().
    bool broken = false;
    bool callPending = false;
    Time pausedUntil{};
    Time timer = kNever;
    ViewPtr started;               // The view of the last epoch that its program has started.
    std::map<int, bool> watching;  // The watched nodes, and whether each watch is confirmed.
    std::map<int, Time> lastArrival;
    std::set<int> neighbours;
    std::set<int> watchers;
    std::vector<std::function<void()>> backlog;  // The events that arrived during a pause.
    Cost cost;
  };

  Simulation(uint64_t seed, int size, Arbiter arbiter, int minSize = 1, Bug bug = Bug::kNone,
             int maxSize = 0, bool keepRanks = false);

  // These inject a fault or another event at the current time. Nodes are given by index, not rank.
  void crash(int node);
  void leave(int node);
  void pause(int node, Duration span);
  void cut(int from, int to);
  void addNewcomer(JoinTerms terms = {});
  void callRegroup(int node);
  void setStore(bool working) { storeWorks_ = working; }
  void emptyStore();
  void delayNextRestore() { delaysRestore_ = true; }  // Its write arrives after it has timed out.
  void delayNextClaim(Duration span) { claimDelay_ = span; }  // Its store call is merely slow.
  void reportMissingRecord(int node);
  void setLatency(Duration longest) { latency_ = longest; }
  void heal();

  void runFor(Duration span);

  // The first violation of safety, if any.
  const std::optional<std::string>& violation() const { return violation_; }

  // Describes a lack of progress that the arbiter does not excuse. Call this long after heal().
  std::optional<std::string> stall() const;

  uint64_t below(uint64_t bound) { return random_() % bound; }
  Duration upTo(Duration longest) { return Duration(below(longest.count()) + 1); }

  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }
  const ViewPtr& latest() const { return views_.rbegin()->second; }
  uint64_t restores() const { return restores_; }
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  static int indexOf(const MemberInfo& info) { return static_cast<int>(info.id) - 1; }

  void after(Duration delay, std::function<void()> event);
  void deliver(int node, Duration delay, std::function<void(Node&)> event);
  void step(int node);
  void send(int from, int to, MembershipMessage message);
  void watch(int from, int to);
  void checkWatch(int from, int to);
  void checkWatchersOf(int node);
  void loseWatch(int from, int to, MemberState state);
  void revoke(uint64_t epoch, const Failure& failure);
  void proposeToStore(int node, ViewPtr proposal);
  void restoreRecord(int node, const RestoreRequest& request);
  RestoreReply applyToStore(const RestoreRequest& request);
  void checkRecord();
  bool isVacant(uint64_t epoch) const { return !stored_ || stored_->epoch < epoch; }
  void runProgram(int node);
  void startEpoch(int node);
  void checkView(const ViewPtr& view);
  void checkRanks(const View& before, const View& after);
  bool isCut(int from, int to) const { return cuts_.contains({from, to}); }
  void trace(const auto&... parts) const;
  void require(bool condition, const std::string& message);

  std::mt19937_64 random_;
  const Bug bug_;
  Time now_ = kStart;
  std::map<std::pair<Time, uint64_t>, std::function<void()>> events_;
  uint64_t nextEvent_ = 0;
  Duration latency_ = 1ms;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::set<std::pair<int, int>> cuts_;
  bool storeWorks_ = true;
  ViewPtr stored_;                 // Null if the store has lost the record.
  std::optional<uint64_t> claim_;  // What a RecordRestorer has put in its place.
  std::set<uint64_t> doubtful_;    // The epochs in which a proposal was sent and got no reply.
  uint64_t claims_ = 0;
  uint64_t restores_ = 0;
  bool delaysRestore_ = false;
  Duration claimDelay_{};
  bool checksRecord_ = false;
  std::set<uint64_t> revoked_;

  std::map<uint64_t, ViewPtr> views_;  // The first view of each epoch that any node held.
  std::map<uint64_t, std::set<int>> abstainers_;
  std::optional<std::string> violation_;
  uint64_t fingerprint_ = 0;
};

}  // namespace multiworld::simulation
