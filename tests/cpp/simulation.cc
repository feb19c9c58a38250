#include "simulation.h"

#include <algorithm>
#include <cstdio>

#include "base/text.h"
#include "membership/neighbours.h"

namespace multiworld::simulation {
namespace {

using Role = MembershipNode::Role;

constexpr Duration kRegroupTimeout = 6 * kHeartbeat;

}  // namespace

void Simulation::trace(const auto&... parts) const {
  if (!tracing) return;
  std::printf("%10.6f %s\n", std::chrono::duration<double>(now_ - kStart).count(),
              concat(parts...).c_str());
}

Simulation::Simulation(uint64_t seed, int size, Arbiter arbiter, int minSize, Bug bug)
    : chance_(seed), bug_(bug) {
  View first{0, {}, {1, arbiter, minSize}};
  for (int index = 0; index < size; ++index) {
    first.members.push_back(nodes_.emplace_back(std::make_unique<Node>(index + 1))->info);
  }
  stored_ = views_[0] = std::make_shared<const View>(std::move(first));
  for (int index = 0; index < size; ++index) {
    nodes_[index]->node.localMember(stored_);
    step(index);
  }
  runFor(10 * latency_);
  for (const auto& node : nodes_) node->cost = {};
}

void Simulation::crash(int node) {
  trace(node, " ends");
  nodes_[node]->alive = false;
  examineWatchersOf(node);
}

void Simulation::leave(int index) {
  const Node& node = *nodes_[index];
  if (!node.alive || node.pausedUntil > now_) return;
  if (node.node.role() == Role::kMember) {
    const ViewPtr view = node.node.view();
    const bool abstains = node.node.mayAbstain();
    // Those who have not started the epoch miss the goodbye, and must count the leaver as lost.
    const auto listens = [&](const MemberInfo& info) {
      return nodes_[indexOf(info)]->adopted == view;
    };
    if (abstains && std::ranges::all_of(view->members, listens))
      abstainers_[view->epoch].insert(index);
    for (const MemberInfo& member : view->members) {
      Node& other = *nodes_[indexOf(member)];
      if (other.adopted == view) other.neighbours.erase(index);  // A goodbye breaks nothing.
      tell(indexOf(member), upTo(latency_), [=, rank = view->rankOf(node.info.id)](Node& told) {
        if (abstains && told.node.view() == view) told.node.onAbstained(rank);
      });
    }
    // Sooner or later an operation needs it.
    after(upTo(kHeartbeat), [this, view] { revoke(view->epoch, {Cause::kLeft, {}, {}}); });
  }
  crash(index);
}

void Simulation::pause(int index, Duration span) {
  Node& node = *nodes_[index];
  if (node.pausedUntil > now_) return;
  trace(index, " pauses for ", describe(span));
  node.pausedUntil = now_ + span;
  examineWatchersOf(index);
  after(span, [this, index, &node] {
    for (const auto& event : std::exchange(node.backlog, {})) event();
    examineWatchersOf(index);
  });
}

void Simulation::cut(int from, int to) {
  if (from == to) return;
  trace(from, " is cut from ", to);
  cuts_.emplace(from, to);
  examine(to, from);
}

void Simulation::heal() {
  trace("the network heals");
  storeWorks_ = true;
  latency_ = 1ms;
  for (const auto& [from, to] : std::exchange(cuts_, {})) examine(to, from);
}

void Simulation::addNewcomer() {
  const int index = static_cast<int>(nodes_.size());
  nodes_.push_back(std::make_unique<Node>(index + 1));
  const auto poll = [this, index](const auto& again) -> void {
    tell(index, upTo(kHeartbeat), [this, again](Node& node) {
      // Under the majority arbiter the members keep the store's copy up to date.
      if (storeWorks_) node.node.apply(latest());
      if (!node.adopted) again(again);
    });
  };
  poll(poll);
}

void Simulation::callRegroup(int index) {
  Node& caller = *nodes_[index];
  if (caller.hung || caller.node.isCalling() || std::exchange(caller.callPending, true)) return;
  const Duration delay = caller.node.refusal() ? kHeartbeat : 5 * latency_;
  tell(index, upTo(delay), [this, view = caller.adopted](Node& node) {
    node.callPending = false;
    if (node.adopted == view) node.node.call(now_ + kRegroupTimeout);
  });
}

void Simulation::runFor(Duration span) {
  const Time end = now_ + span;
  for (int atOneMoment = 0; !events_.empty() && !violation_; ++atOneMoment) {
    const Time when = events_.begin()->first.first;
    if (when > end) break;
    if (std::exchange(now_, when) != when) atOneMoment = 0;
    require(atOneMoment < 100000, "time stands still");
    fingerprint_ = fingerprint_ * 31 + when.time_since_epoch().count();
    events_.extract(events_.begin()).mapped()();
  }
  now_ = end;
}

void Simulation::after(Duration delay, std::function<void()> event) {
  events_.emplace(std::pair(now_ + delay, nextEvent_++), std::move(event));
}

void Simulation::tell(int index, Duration delay, std::function<void(Node&)> event) {
  after(delay, [this, index, event = std::move(event)] {
    Node& node = *nodes_[index];
    const auto happen = [this, index, event, &node] {
      if (!node.alive) return;
      event(node);
      step(index);
    };
    node.pausedUntil > now_ ? node.backlog.emplace_back(happen), void() : happen();
  });
}

void Simulation::step(int index) {
  Node& node = *nodes_[index];
  MembershipNode::Actions actions = node.node.step(now_);
  if (node.node.view()) record(node.node.view());
  for (const MemberInfo& info : actions.watches) watch(index, indexOf(info));
  for (auto& [info, message] : actions.messages) send(index, indexOf(info), std::move(message));
  if (actions.forStore) askStore(index, std::move(actions.forStore));
  follow(index);

  if (const Time next = node.node.nextStep(); next < node.timer) {
    node.timer = next;
    tell(index, std::max(next, now_) - now_, [next](Node& woken) {
      if (woken.timer == next) woken.timer = kNever;
    });
  }
}

void Simulation::send(int from, int to, MembershipMessage message) {
  Node& sender = *nodes_[from];
  ++sender.cost.messages;
  trace(from, " sends ", to, " kind ", static_cast<int>(message.kind), " in epoch ", message.epoch,
        message.checkIn.calling ? ", calling" : "", message.checkIn.chosen ? ", chosen " : " ",
        message.refusal.why);
  if (message.rank >= 0) {
    require(views_.at(message.epoch)->members.at(message.rank).id == sender.info.id,
            "a member acts in an epoch that it does not belong to");
  }
  if (bug_ == Bug::kAcceptorsForget && message.kind == MembershipMessage::Kind::kPromise)
    message.view.reset();
  watch(from, to);
  if (isCut(from, to)) return;
  Time& incoming = sender.lastArrival[to];
  incoming = std::max(incoming, now_ + upTo(latency_));
  const bool mayDieWithSender = below(2) == 0;
  tell(to, incoming - now_, [&sender, mayDieWithSender, message = std::move(message)](Node& node) {
    if (sender.alive || !mayDieWithSender) node.node.receive(message);
  });
}

void Simulation::watch(int from, int to) {
  if (!nodes_[from]->watching.emplace(to, false).second) return;
  ++nodes_[from]->cost.watches;
  nodes_[to]->watchers.insert(from);
  examine(from, to);
}

void Simulation::examineWatchersOf(int node) {
  for (const int watcher : nodes_[node]->watchers) examine(watcher, node);
}

// Does what heartbeats and sockets would do for one watch, after either end has changed.
void Simulation::examine(int from, int to) {
  if (!nodes_[from]->watching.contains(to)) return;
  const Node& target = *nodes_[to];
  const auto isSilent = [this, from, to, &target] {
    const auto watch = nodes_[from]->watching.find(to);
    const bool opening = watch != nodes_[from]->watching.end() && !watch->second;
    return isCut(to, from) || (opening && isCut(from, to)) ||
           (target.alive && target.pausedUntil > now_);
  };
  const bool wasSilent = isSilent();
  tell(from, upTo(latency_) + (wasSilent ? kHeartbeat : Duration()),
       [=, this, &target](Node& node) {
         const auto watch = node.watching.find(to);
         if (watch == node.watching.end()) return;
         if (isSilent())
           return wasSilent ? lose(from, to, MemberState::kSilent) : examine(from, to);
         if (!target.alive) return lose(from, to, MemberState::kDead);
         if (!std::exchange(watch->second, true)) node.node.onReached(target.info.id);
       });
}

void Simulation::lose(int from, int to, MemberState how) {
  Node& node = *nodes_[from];
  trace(from, " loses ", to);
  node.watching.erase(to);
  nodes_[to]->watchers.erase(from);
  node.node.onLost(nodes_[to]->info.id, how);
  if (node.node.role() != Role::kMember) return;
  const int rank = node.node.view()->rankOf(nodes_[to]->info.id);
  if (bug_ == Bug::kDeadDoNotCount && how == MemberState::kDead && rank >= 0) {
    node.node.onAbstained(rank);
  }
  if (node.neighbours.erase(to) == 0) return;
  const Failure failure{how == MemberState::kDead ? Cause::kExited : Cause::kSilent, {rank}, {}};
  if (!std::exchange(node.broken, true)) node.node.onRevoked(failure);
  revoke(node.adopted->epoch, failure);
}

// The flood of a revoke, which the tests of GossipState cover. It costs a letter to each neighbour.
void Simulation::revoke(uint64_t epoch, const Failure& failure) {
  if (!revoked_.insert(epoch).second) return;
  for (const MemberInfo& member : views_.at(epoch)->members) {
    tell(indexOf(member), upTo(3 * latency_), [=](Node& node) {
      if (!node.adopted || node.adopted->epoch != epoch || node.node.view() != node.adopted) return;
      node.cost.messages += node.neighbours.size();
      if (!std::exchange(node.broken, true)) node.node.onRevoked(failure);
    });
  }
}

void Simulation::askStore(int index, ViewPtr proposal) {
  nodes_[index]->cost.storeCalls += 3;  // Read, compare and set, read.
  after(upTo(2 * latency_), [this, index, proposal = std::move(proposal)] {
    const bool follows = stored_->epoch + 1 == proposal->epoch || bug_ == Bug::kStoreDoesNotCompare;
    // A store that fails may have taken the write all the same.
    if (follows && (storeWorks_ || below(4) == 0)) record(stored_ = proposal);
    tell(index, upTo(latency_), [answer = storeWorks_ ? stored_ : nullptr, proposal](Node& node) {
      answer ? node.node.onStoreView(answer)
             : node.node.onStoreFailure(proposal->epoch - 1, {"it is down"});
    });
  });
}

// What the node's program does: it regroups when its epoch is broken or someone is waiting.
void Simulation::follow(int index) {
  Node& node = *nodes_[index];
  if (node.node.role() == Role::kEvicted && node.alive) return crash(index);  // It destroys.
  if (node.node.role() != Role::kMember) return;
  if (node.node.view() != node.adopted) adopt(index);
  if (node.broken) callRegroup(index);
  if (node.node.joiners() > 0 && !node.node.isCalling() && !node.callPending) {
    for (const MemberInfo& member : node.adopted->members) callRegroup(indexOf(member));
  }
}

void Simulation::adopt(int index) {
  Node& node = *nodes_[index];
  require(!node.adopted || node.adopted->epoch + 1 == node.node.view()->epoch,
          "a member skipped an epoch, or came back after it was removed");
  node.adopted = node.node.view();
  trace(index, " starts epoch ", node.adopted->epoch, " of size ", node.adopted->size(),
        node.hung ? ", hung" : "");
  node.neighbours.clear();
  const int rank = node.adopted->rankOf(node.info.id);
  for (const int other : neighboursOf(rank, std::vector<bool>(node.adopted->size()))) {
    const int neighbour = indexOf(node.adopted->members[other]);
    node.neighbours.insert(neighbour);
    watch(index, neighbour);
  }
  node.broken = revoked_.contains(node.adopted->epoch);
  if (node.broken) node.node.onRevoked({Cause::kAborted, {}, {}});

  // A neighbour that never starts the epoch breaks it. The member is then still inside its regroup
  // or join, which goes another round even if its program is about to hang.
  tell(index, 2 * kHeartbeat, [this, view = node.adopted](Node& waiter) {
    const auto isLate = [&](int other) { return nodes_[other]->adopted != view; };
    if (waiter.adopted == view && std::ranges::any_of(waiter.neighbours, isLate)) {
      revoke(view->epoch, {Cause::kTimeout, {}, {}});
      if (waiter.hung && !waiter.node.isCalling()) waiter.node.call(now_ + kRegroupTimeout);
    }
  });
}

void Simulation::record(const ViewPtr& view) {
  const auto [entry, isNew] = views_.emplace(view->epoch, view);
  if (!isNew) {
    if (entry->second == view) return;
    return require(false, concat("there are two views of epoch ", view->epoch));
  }
  require(views_.contains(view->epoch - 1), "an epoch was skipped");
  if (violation_) return;
  const View& before = *views_.at(view->epoch - 1);
  require(view->size() >= view->config.minSize, "a view is below min_size");
  int previous = -1;
  for (const MemberInfo& member : view->members) {
    const int rank = before.rankOf(member.id);
    require(rank < 0 || rank > previous, "survivors lost their order, or follow a newcomer");
    previous = rank < 0 ? kMaxMembers : rank;
  }
}

std::optional<std::string> Simulation::stall() const {
  // A majority, or a store whose answer was lost, may have chosen a view that nobody alive has
  // heard of. It is for the earlier one's members to bring it back, once they have a reason to
  // regroup.
  ViewPtr current = latest();
  const auto holdsIt = [&](const auto& node) { return node->alive && node->adopted == current; };
  while (current->epoch > 0 && std::ranges::none_of(nodes_, holdsIt)) {
    current = views_.at(current->epoch - 1);
  }
  const View& view = *current;
  std::vector<bool> living(view.size());
  std::vector<bool> electorate(view.size(), true);
  int able = 0;
  int waiting = 0;
  bool settled = !revoked_.contains(view.epoch);
  for (int index = 0; index < std::ssize(nodes_); ++index) {
    const Node& node = *nodes_[index];
    const int rank = view.rankOf(node.info.id);
    if (rank >= 0) {
      living[rank] = node.alive;
      electorate[rank] =
          !abstainers_.contains(view.epoch) || !abstainers_.at(view.epoch).contains(index);
      able += node.alive && !node.hung ? 1 : 0;
      settled = settled && node.alive && node.adopted == current;
    } else if (node.alive && !node.adopted) {
      ++waiting;
    }
  }
  const bool allowed = able > 0 && able + waiting >= view.config.minSize &&
                       (view.config.arbiter == Arbiter::kStore || isMajority(living, electorate));
  if (!allowed || (settled && waiting == 0)) return std::nullopt;
  return concat("no progress from epoch ", view.epoch, ", with ", able, " of ", view.size(),
                " members able and ", waiting, " waiting");
}

void Simulation::require(bool condition, const std::string& complaint) {
  if (!condition && !violation_) violation_ = complaint;
}

}  // namespace multiworld::simulation
