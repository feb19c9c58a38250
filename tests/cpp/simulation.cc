#include "simulation.h"

#include <algorithm>
#include <cstdio>

#include "base/text.h"
#include "membership/neighbours.h"

namespace multiworld::simulation {
namespace {

using Role = MembershipNode::Role;

constexpr Duration kRegroupTimeout = 6 * kHeartbeatTimeout;

}  // namespace

void Simulation::trace(const auto&... parts) const {
  if (!tracing) return;
  std::printf("%10.6f %s\n", std::chrono::duration<double>(now_ - kStart).count(),
              concat(parts...).c_str());
}

Simulation::Simulation(uint64_t seed, int size, Arbiter arbiter, int minSize, Bug bug, int maxSize,
                       bool keepRanks)
    : random_(seed), bug_(bug) {
  View first{0, {}, {1, arbiter, minSize, maxSize, keepRanks}};
  for (int index = 0; index < size; ++index) {
    first.members.push_back(nodes_.emplace_back(std::make_unique<Node>(index + 1))->info);
  }
  stored_ = views_[0] = std::make_shared<const View>(std::move(first));
  for (int index = 0; index < size; ++index) {
    nodes_[index]->protocol.installView(stored_);
    step(index);
  }
  runFor(10 * latency_);
  for (const auto& node : nodes_) node->cost = {};
}

void Simulation::crash(int node) {
  trace(node, " ends");
  nodes_[node]->alive = false;
  checkWatchersOf(node);
}

void Simulation::leave(int index) {
  const Node& node = *nodes_[index];
  if (!node.alive || node.pausedUntil > now_) return;
  if (node.protocol.role() == Role::kMember) {
    const ViewPtr view = node.protocol.view();
    const bool abstains = node.protocol.mayAbstain() || bug_ == Bug::kProposersAbstain;
    // Members that have not started the epoch miss the leave, and must count this one as lost.
    const auto hasStarted = [&](const MemberInfo& info) {
      return nodes_[indexOf(info)]->started == view;
    };
    if (abstains && std::ranges::all_of(view->members, hasStarted))
      abstainers_[view->epoch].insert(index);
    for (const MemberInfo& member : view->members) {
      Node& other = *nodes_[indexOf(member)];
      if (other.started == view) other.neighbours.erase(index);  // A leave revokes nothing.
      deliver(indexOf(member), upTo(latency_),
              [=, rank = view->rankOf(node.info.id)](Node& receiver) {
                if (abstains && receiver.protocol.view() == view)
                  receiver.protocol.onAbstained(rank);
              });
    }
    // Eventually an operation needs the member that left, and that revokes the epoch.
    after(upTo(kHeartbeatTimeout), [this, view] { revoke(view->epoch, {Cause::kLeft, {}, {}}); });
  }
  crash(index);
}

void Simulation::pause(int index, Duration span) {
  Node& node = *nodes_[index];
  if (node.pausedUntil > now_) return;
  trace(index, " pauses for ", describe(span));
  node.pausedUntil = now_ + span;
  checkWatchersOf(index);
  after(span, [this, index, &node] {
    for (const auto& event : std::exchange(node.backlog, {})) event();
    checkWatchersOf(index);
  });
}

void Simulation::cut(int from, int to) {
  if (from == to) return;
  trace(from, " is cut from ", to);
  cuts_.emplace(from, to);
  checkWatch(to, from);
}

void Simulation::emptyStore() {
  trace("the store loses its keys");
  stored_.reset();
  claim_.reset();
  if (!std::exchange(checksRecord_, true)) checkRecord();
}

void Simulation::reportMissingRecord(int node) {
  deliver(node, upTo(latency_), [](Node& checker) { checker.protocol.onRecordMissing(); });
}

void Simulation::heal() {
  trace("the network heals");
  storeWorks_ = true;
  delaysRestore_ = false;
  latency_ = 1ms;
  for (const auto& [from, to] : std::exchange(cuts_, {})) checkWatch(to, from);
}

void Simulation::addNewcomer(JoinTerms terms) {
  const int index = static_cast<int>(nodes_.size());
  nodes_.push_back(std::make_unique<Node>(index + 1, terms));
  const auto poll = [this, index](const auto& again) -> void {
    deliver(index, upTo(kHeartbeatTimeout), [this, again](Node& node) {
      // The record holds the latest view under either arbiter, since the members publish it.
      // A spare reads it only once it has lost all the members.
      const bool reads = !node.protocol.isSpare() || (stored_ && node.protocol.hasLostAllMembers());
      if (storeWorks_ && reads) node.protocol.requestJoin(stored_ ? latest() : nullptr);
      if (!node.started) again(again);
    });
  };
  poll(poll);
}

void Simulation::callRegroup(int index) {
  Node& caller = *nodes_[index];
  if (caller.hung || caller.protocol.isCalling() || std::exchange(caller.callPending, true)) return;
  const Duration delay = caller.protocol.refusal() ? kHeartbeatTimeout : 5 * latency_;
  deliver(index, upTo(delay), [this, view = caller.started](Node& node) {
    node.callPending = false;
    if (node.started == view) node.protocol.beginCall(now_ + kRegroupTimeout);
  });
}

void Simulation::runFor(Duration span) {
  const Time end = now_ + span;
  for (int eventsAtOnce = 0; !events_.empty() && !violation_; ++eventsAtOnce) {
    const Time when = events_.begin()->first.first;
    if (when > end) break;
    if (std::exchange(now_, when) != when) eventsAtOnce = 0;
    require(eventsAtOnce < 100000, "time stands still");
    fingerprint_ = fingerprint_ * 31 + when.time_since_epoch().count();
    events_.extract(events_.begin()).mapped()();
  }
  now_ = end;
}

void Simulation::after(Duration delay, std::function<void()> event) {
  events_.emplace(std::pair(now_ + delay, nextEvent_++), std::move(event));
}

// Runs `event` on a node after `delay`, and then steps the node. A pause defers it.
void Simulation::deliver(int index, Duration delay, std::function<void(Node&)> event) {
  after(delay, [this, index, event = std::move(event)] {
    Node& node = *nodes_[index];
    const auto run = [this, index, event, &node] {
      if (!node.alive) return;
      event(node);
      step(index);
    };
    node.pausedUntil > now_ ? node.backlog.emplace_back(run), void() : run();
  });
}

void Simulation::step(int index) {
  Node& node = *nodes_[index];
  MembershipNode::Actions actions = node.protocol.step(now_);
  if (node.protocol.view()) checkView(node.protocol.view());
  for (const MemberInfo& info : actions.watches) watch(index, indexOf(info));
  for (auto& [info, message] : actions.messages) send(index, indexOf(info), std::move(message));
  if (actions.storeProposal) proposeToStore(index, std::move(actions.storeProposal));
  if (actions.restoreRequest) restoreRecord(index, *actions.restoreRequest);
  if (!actions.restoreError.empty()) trace(index, " cannot restore: ", actions.restoreError);
  runProgram(index);

  if (const Time next = node.protocol.nextStep(); next < node.timer) {
    node.timer = next;
    deliver(index, std::max(next, now_) - now_, [next](Node& woken) {
      if (woken.timer == next) woken.timer = kNever;
    });
  }
}

void Simulation::send(int from, int to, MembershipMessage message) {
  Node& sender = *nodes_[from];
  ++sender.cost.messages;
  trace(from, " sends ", to, " kind ", static_cast<int>(message.kind), " in epoch ", message.epoch,
        message.checkIn.calling ? ", calling" : "",
        message.checkIn.toContact ? ", to its contact " : " ", message.refusal.why);
  if (message.rank >= 0) {
    require(views_.at(message.epoch)->members.at(message.rank).id == sender.info.id,
            "a member acts in an epoch that it does not belong to");
  }
  if (bug_ == Bug::kAcceptorsForget && message.kind == MembershipMessage::Kind::kPromise)
    message.view.reset();
  watch(from, to);
  if (isCut(from, to)) return;
  Time& arrival = sender.lastArrival[to];
  arrival = std::max(arrival, now_ + upTo(latency_));
  const bool mayDieWithSender = below(2) == 0;
  deliver(to, arrival - now_,
          [&sender, mayDieWithSender, message = std::move(message)](Node& node) {
            if (sender.alive || !mayDieWithSender) node.protocol.receive(message);
          });
}

void Simulation::watch(int from, int to) {
  if (!nodes_[from]->watching.emplace(to, false).second) return;
  ++nodes_[from]->cost.watches;
  nodes_[to]->watchers.insert(from);
  checkWatch(from, to);
}

void Simulation::checkWatchersOf(int node) {
  for (const int watcher : nodes_[node]->watchers) checkWatch(watcher, node);
}

// Models the heartbeats and the socket of one watch. Call this whenever either end has changed.
void Simulation::checkWatch(int from, int to) {
  if (!nodes_[from]->watching.contains(to)) return;
  const Node& target = *nodes_[to];
  const auto isSilent = [this, from, to, &target] {
    const auto watch = nodes_[from]->watching.find(to);
    const bool opening = watch != nodes_[from]->watching.end() && !watch->second;
    return isCut(to, from) || (opening && isCut(from, to)) ||
           (target.alive && target.pausedUntil > now_);
  };
  const bool wasSilent = isSilent();
  deliver(from, upTo(latency_) + (wasSilent ? kHeartbeatTimeout : Duration()),
          [=, this, &target](Node& node) {
            const auto watch = node.watching.find(to);
            if (watch == node.watching.end()) return;
            if (isSilent())
              return wasSilent ? loseWatch(from, to, MemberState::kSilent) : checkWatch(from, to);
            if (!target.alive) return loseWatch(from, to, MemberState::kDead);
            if (!std::exchange(watch->second, true)) node.protocol.onReached(target.info.id);
          });
}

void Simulation::loseWatch(int from, int to, MemberState state) {
  Node& node = *nodes_[from];
  trace(from, " loses ", to);
  node.watching.erase(to);
  nodes_[to]->watchers.erase(from);
  node.protocol.onLost(nodes_[to]->info.id, state);
  if (node.protocol.role() != Role::kMember) return;
  const int rank = node.protocol.view()->rankOf(nodes_[to]->info.id);
  if (bug_ == Bug::kDeadAbstain && state == MemberState::kDead && rank >= 0) {
    node.protocol.onAbstained(rank);
  }
  if (node.neighbours.erase(to) == 0) return;
  const Failure failure{state == MemberState::kDead ? Cause::kExited : Cause::kSilent, {rank}, {}};
  if (!std::exchange(node.broken, true)) node.protocol.onRevoked(failure);
  revoke(node.started->epoch, failure);
}

// Models a revoke's gossip, at one message per neighbour. membership_test.cc tests the real one.
void Simulation::revoke(uint64_t epoch, const Failure& failure) {
  if (!revoked_.insert(epoch).second) return;
  for (const MemberInfo& member : views_.at(epoch)->members) {
    deliver(indexOf(member), upTo(3 * latency_), [=](Node& node) {
      if (!node.started || node.started->epoch != epoch || node.protocol.view() != node.started)
        return;
      node.cost.messages += node.neighbours.size();
      if (!std::exchange(node.broken, true)) node.protocol.onRevoked(failure);
    });
  }
}

void Simulation::proposeToStore(int index, ViewPtr proposal) {
  nodes_[index]->cost.storeCalls += 3;  // Read, compare and set, read.
  after(upTo(2 * latency_), [this, index, proposal = std::move(proposal)] {
    const uint64_t epoch = proposal->epoch - 1;
    const bool follows = stored_ && (stored_->epoch == epoch || bug_ == Bug::kStoreDoesNotCompare);
    if (follows && storeWorks_) checkView(stored_ = proposal);
    // A store call that fails may still write, at once or much later.
    const bool isSent = follows && !storeWorks_ && below(3) == 0;
    if (isSent) {
      doubtful_.insert(epoch);
      after(upTo(below(2) == 0 ? latency_ : 8 * kHeartbeatTimeout), [=, this] {
        if (stored_ && stored_->epoch == epoch) checkView(stored_ = proposal);
      });
    }
    const StoreFailure failure{{"it failed"}, isSent && bug_ != Bug::kProposersForget, storeWorks_};
    const ViewPtr answer = storeWorks_ && !isVacant(epoch) ? stored_ : nullptr;
    deliver(index, upTo(latency_), [=](Node& node) {
      if (answer) return node.protocol.onStoreView(answer);
      node.protocol.onStoreFailure(epoch, failure);
    });
  });
}

void Simulation::restoreRecord(int index, const RestoreRequest& request) {
  nodes_[index]->cost.storeCalls += 3;
  const bool isLate = request.claim && std::exchange(delaysRestore_, false);
  const Duration slowness = request.claim ? Duration() : std::exchange(claimDelay_, {});
  after(slowness + upTo(2 * latency_), [=, this] {
    RestoreReply reply{.error = "it failed"};
    if (storeWorks_ && !isLate) {
      reply = applyToStore(request);
      if (reply.claim && bug_ == Bug::kRestoreWithoutSecondRound) {
        reply = applyToStore({request.view, reply.claim});
      }
    } else if (isLate || below(4) == 0) {
      after(upTo(8 * kHeartbeatTimeout), [=, this] { applyToStore(request); });
    }
    deliver(index, upTo(latency_),
            [=](Node& node) { node.protocol.onRestoreReply(request.view->epoch, reply); });
  });
}

RestoreReply Simulation::applyToStore(const RestoreRequest& request) {
  if (!isVacant(request.view->epoch)) return {};
  if (!request.claim) {
    stored_.reset();
    return {claim_ = ++claims_};
  }
  if (claim_ != request.claim && bug_ != Bug::kRestoreWithoutClaim) return {.error = "no claim"};
  trace("the store gets the record of epoch ", request.view->epoch, " back");
  ++restores_;
  claim_.reset();
  stored_ = request.view;
  return {};
}

// Models the periodic check. The lowest living rank of each view makes it, even of an old view.
void Simulation::checkRecord() {
  after(upTo(kRecordRefreshPeriod), [this] {
    checksRecord_ = !stored_;
    if (!checksRecord_) return;
    for (int index = 0; storeWorks_ && index < std::ssize(nodes_); ++index) {
      const ViewPtr& view = nodes_[index]->started;
      if (!view) continue;
      const auto keeper = std::ranges::find_if(
          view->members, [this](const MemberInfo& info) { return nodes_[indexOf(info)]->alive; });
      if (keeper == view->members.end() || indexOf(*keeper) != index) continue;
      reportMissingRecord(index);
    }
    checkRecord();
  });
}

// Models the node's program, which regroups when its epoch is broken or a newcomer is waiting.
void Simulation::runProgram(int index) {
  Node& node = *nodes_[index];
  if (node.protocol.role() == Role::kEvicted && node.alive) return crash(index);  // It exits.
  if (node.protocol.role() != Role::kMember) return;
  if (node.protocol.view() != node.started) startEpoch(index);
  if (node.broken) callRegroup(index);
  const JoinerQueue& joiners = node.protocol.joiners();
  const bool hasRoom = joiners.responsive().size() > joiners.spares(node.started->size()).size();
  if (hasRoom && !node.protocol.isCalling() && !node.callPending) {
    for (const MemberInfo& member : node.started->members) callRegroup(indexOf(member));
  }
}

void Simulation::startEpoch(int index) {
  Node& node = *nodes_[index];
  require(!node.started || node.started->epoch + 1 == node.protocol.view()->epoch,
          "a member skipped an epoch, or came back after it was removed");
  node.started = node.protocol.view();
  trace(index, " starts epoch ", node.started->epoch, " of size ", node.started->size(),
        node.hung ? ", hung" : "");
  node.neighbours.clear();
  const int rank = node.started->rankOf(node.info.id);
  for (const int other : neighboursOf(rank, std::vector<bool>(node.started->size()))) {
    const int neighbour = indexOf(node.started->members[other]);
    node.neighbours.insert(neighbour);
    watch(index, neighbour);
  }
  node.broken = revoked_.contains(node.started->epoch);
  if (node.broken) node.protocol.onRevoked({Cause::kAborted, {}, {}});

  // The epoch is revoked if a neighbour never starts it. The member is then still inside its
  // regroup or join, so it runs another round even if its program hangs afterwards.
  deliver(index, 2 * kHeartbeatTimeout, [this, view = node.started](Node& waiter) {
    const auto isLate = [&](int other) { return nodes_[other]->started != view; };
    if (waiter.started == view && std::ranges::any_of(waiter.neighbours, isLate)) {
      revoke(view->epoch, {Cause::kTimeout, {}, {}});
      if (waiter.hung && !waiter.protocol.isCalling())
        waiter.protocol.beginCall(now_ + kRegroupTimeout);
    }
  });
}

void Simulation::checkView(const ViewPtr& view) {
  const auto [entry, isNew] = views_.emplace(view->epoch, view);
  if (!isNew) {
    if (entry->second == view) return;
    return require(false, concat("there are two views of epoch ", view->epoch));
  }
  require(views_.contains(view->epoch - 1), "an epoch was skipped");
  if (violation_) return;
  const View& before = *views_.at(view->epoch - 1);
  require(view->size() >= view->config.minSize, "a view is below min_size");
  require(!view->config.hasMaxSize() || view->size() <= view->config.maxSize,
          "a view is above max_size");
  for (const MemberInfo& member : view->members) {
    const bool isBound = nodes_[indexOf(member)]->terms.isBound() && before.rankOf(member.id) < 0;
    require(!isBound || nodes_[indexOf(member)]->terms.hasRoomBeside(view->size() - 1),
            "a newcomer was admitted beyond its own max_size");
  }
  require(view->config == before.config, "a world's settings have changed");
  checkRanks(before, *view);
}

void Simulation::checkRanks(const View& before, const View& after) {
  std::vector<int> vacated;
  for (int rank = 0; rank < before.size(); ++rank) {
    if (after.rankOf(before.members[rank].id) < 0) vacated.push_back(rank);
  }
  const int newcomers = after.size() - before.size() + static_cast<int>(vacated.size());
  // The ranks below this one are all either kept or filled.
  const int firstGap = newcomers < std::ssize(vacated) ? vacated[newcomers] : before.size();
  int previous = -1;
  for (int rank = 0; rank < after.size(); ++rank) {
    const int old = before.rankOf(after.members[rank].id);
    require(old < 0 || old > previous, "survivors lost their order");
    previous = std::max(previous, old);
    if (!after.config.keepRanks) {
      require((old < 0) == (rank >= after.size() - newcomers), "a survivor follows a newcomer");
    } else if (old >= 0) {
      require(old == rank || old > firstGap, "a survivor lost a rank that it could have kept");
    } else {
      require(rank < firstGap || rank >= before.size(), "a newcomer took a survivor's rank");
    }
  }
}

std::optional<std::string> Simulation::stall() const {
  // A majority, or a store whose reply was lost, may have chosen a view that no live node knows.
  // The previous view's members recover it only when they next regroup, so check their progress.
  ViewPtr current = latest();
  const auto holdsIt = [&](const auto& node) { return node->alive && node->started == current; };
  while (current->epoch > 0 && std::ranges::none_of(nodes_, holdsIt)) {
    current = views_.at(current->epoch - 1);
  }
  const View& view = *current;
  std::vector<bool> living(view.size());
  std::vector<bool> voters(view.size(), true);
  int responsive = 0;
  int waiting = 0;
  bool hasRoom = false;  // For one of those that wait.
  bool stable = !revoked_.contains(view.epoch);
  for (int index = 0; index < std::ssize(nodes_); ++index) {
    const Node& node = *nodes_[index];
    const int rank = view.rankOf(node.info.id);
    if (rank >= 0) {
      living[rank] = node.alive;
      voters[rank] =
          !abstainers_.contains(view.epoch) || !abstainers_.at(view.epoch).contains(index);
      responsive += node.alive && !node.hung ? 1 : 0;
      stable = stable && node.alive && node.started == current;
    } else if (node.alive && !node.started) {
      ++waiting;
      const JoinTerms terms =
          view.config.hasMaxSize() ? JoinTerms{view.config.maxSize} : node.terms;
      hasRoom = hasRoom || terms.hasRoomBeside(view.size());
    }
  }
  const bool allowed = responsive > 0 && responsive + waiting >= view.config.minSize &&
                       (view.config.arbiter == Arbiter::kStore || isMajority(living, voters));
  // A lost record must come back if it has had no successor, and every member can confirm that.
  if (!stored_) {
    const bool confirmable = current == latest() && !doubtful_.contains(view.epoch) &&
                             std::ranges::count(living, true) > 0 &&
                             std::ranges::equal(voters, living, std::less_equal());
    if (!confirmable) return std::nullopt;
    return concat("the record of epoch ", view.epoch, " was not put back");
  }
  if (!allowed || (stable && !hasRoom)) return std::nullopt;
  return concat("no progress from epoch ", view.epoch, ", with ", responsive, " of ", view.size(),
                " members able and ", waiting, " waiting");
}

void Simulation::require(bool condition, const std::string& message) {
  if (!condition && !violation_) violation_ = message;
}

}  // namespace multiworld::simulation
