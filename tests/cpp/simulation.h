#pragma once

// A deterministic world of real Councils, with a simulated clock, network, store and programs.
//
// The network keeps the order of letters between two members, and promises nothing else: a loss may
// overtake a letter, and letters on a cut path vanish. The same seed gives the same run.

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

inline constexpr Duration kHeartbeat = 1s;

inline constexpr Time kStart{1000s};

// Whether runs print what happens.
inline bool tracing = false;

// Mistakes that the checks must catch. Each is made by lying to the real code.
enum class Bug : uint8_t {
  kNone,
  kDeadDoNotCount,   // A member that died is passed off as one that never voted.
  kAcceptorsForget,  // Promises hide the view that their sender has accepted.
  kStoreDoesNotCompare,
};

struct Cost {
  uint64_t messages = 0;  // Sent.
  uint64_t watches = 0;   // Opened.
  uint64_t storeCalls = 0;
};

class Simulation {
 public:
  struct Node {
    explicit Node(MemberId id) : info{.id = id}, node(info, kHeartbeat) {}

    const MemberInfo info;
    MembershipNode node;
    bool alive = true;
    bool hung = false;  // Its program never calls regroup().
    bool broken = false;
    bool callPending = false;
    Time pausedUntil{};
    Time timer = kNever;
    ViewPtr adopted;
    std::map<int, bool> watching;  // Whether each watch is confirmed.
    std::map<int, Time> lastArrival;
    std::set<int> neighbours;
    std::set<int> watchers;
    std::vector<std::function<void()>> backlog;  // What came while it was paused.
    Cost cost;
  };

  Simulation(uint64_t seed, int size, Arbiter arbiter, int minSize = 1, Bug bug = Bug::kNone);

  // Faults and other events, at the present moment. They take indices of nodes.
  void crash(int node);
  void leave(int node);
  void pause(int node, Duration span);
  void cut(int from, int to);
  void addNewcomer();
  void callRegroup(int node);
  void setStore(bool working) { storeWorks_ = working; }
  void setLatency(Duration longest) { latency_ = longest; }
  void heal();

  void runFor(Duration span);

  // What is wrong, if anything: a broken promise at any time, and for the second, a lack of
  // progress although the arbiter allows it. Call that one long after heal().
  const std::optional<std::string>& violation() const { return violation_; }
  std::optional<std::string> stall() const;

  uint64_t below(uint64_t bound) { return chance_() % bound; }
  Duration upTo(Duration longest) { return Duration(below(longest.count()) + 1); }

  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }
  const ViewPtr& latest() const { return views_.rbegin()->second; }
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  static int indexOf(const MemberInfo& info) { return static_cast<int>(info.id) - 1; }

  void after(Duration delay, std::function<void()> event);
  void tell(int node, Duration delay, std::function<void(Node&)> event);
  void step(int node);
  void send(int from, int to, MembershipMessage message);
  void watch(int from, int to);
  void examine(int from, int to);
  void examineWatchersOf(int node);
  void lose(int from, int to, MemberState how);
  void revoke(uint64_t epoch, const Failure& failure);
  void askStore(int node, ViewPtr proposal);
  void follow(int node);
  void adopt(int node);
  void record(const ViewPtr& view);
  bool isCut(int from, int to) const { return cuts_.contains({from, to}); }
  void trace(const auto&... parts) const;
  void require(bool condition, const std::string& complaint);

  std::mt19937_64 chance_;
  const Bug bug_;
  Time now_ = kStart;
  std::map<std::pair<Time, uint64_t>, std::function<void()>> events_;
  uint64_t nextEvent_ = 0;
  Duration latency_ = 1ms;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::set<std::pair<int, int>> cuts_;
  bool storeWorks_ = true;
  ViewPtr stored_;
  std::set<uint64_t> revoked_;

  std::map<uint64_t, ViewPtr> views_;  // The first that any node held, by epoch.
  std::map<uint64_t, std::set<int>> abstainers_;
  std::optional<std::string> violation_;
  uint64_t fingerprint_ = 0;
};

}  // namespace multiworld::simulation
