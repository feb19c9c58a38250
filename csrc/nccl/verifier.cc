#include "nccl/verifier.h"

#include <algorithm>
#include <utility>

namespace multiworld::nccl {

using collectives::Kind;
using Signed = ControlMessage<CallSignature>;

Verifier::Verifier(const Context& context)
    : session_(*context.session), host_(*context.host), team_{context.rank(), context.size()} {
  for (int distance = 1; distance < team_.size; distance *= 2) {
    rounds_.push_back({team_.after(distance), team_.after(-distance)});
  }
}

void Verifier::add(TaskPtr task) {
  const std::lock_guard lock(newMutex_);
  new_.push_back(std::move(task));
  ++undecided_;
}

std::vector<TaskPtr> Verifier::open() {
  std::vector<TaskPtr> tasks;
  const std::lock_guard lock(mutex_);
  for (const PendingCheck& check : checks_) tasks.push_back(check.task);
  const std::lock_guard newLock(newMutex_);
  tasks.insert(tasks.end(), new_.begin(), new_.end());
  return tasks;
}

void Verifier::advance(bool insist) {
  if (isIdle()) return;
  const auto lock = insist ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock) return;
  awaited_.clear();
  try {
    admitNew();
    decide(spread(examine()));
    checkDeadlines();
  } catch (const Fault& fault) {
    session_.revoke(fault.failure);
  }
  const auto ending = session_.status().ending();
  if (!ending) return;
  std::erase_if(checks_, [&](const PendingCheck& check) {
    if (check.task->committed || check.task->collectiveCount > 0) hasLostResults_ = true;
    if (!check.task->launched.done()) return false;
    --undecided_;
    check.task->onResult(std::make_exception_ptr(*ending));
    return true;
  });
}

bool Verifier::awaitMessage(const TaskPtr& task, Time until) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Operation>> awaited = awaited_;
  lock.unlock();
  if (awaited.empty()) return false;
  awaited.push_back(task);  // Another thread may just have decided it.
  host_.waitAny(awaited, until);
  return true;
}

void Verifier::admitNew() {
  std::unique_lock lock(newMutex_);
  // Signatures go out in the order of the calls, and each needs its task's form.
  const auto end = std::ranges::find_if(new_, [this](const TaskPtr& task) {
    return task->form == Form::kUnknown && !session_.status().ended();
  });
  const std::vector<TaskPtr> tasks(new_.begin(), end);
  new_.erase(new_.begin(), end);
  lock.unlock();
  for (const TaskPtr& task : tasks) {
    PendingCheck& check = checks_.emplace_back(PendingCheck{task});
    if (session_.status().ended()) continue;
    for (size_t entry = 0; entry < task->requests.size(); ++entry) {
      std::visit([&](const auto& each) { announce(check, entry, each); }, task->requests[entry]);
    }
    check.called = called_;
    nextDeadline_ = std::min(nextDeadline_, task->deadline);
  }
}

void Verifier::announce(PendingCheck& check, size_t entry, const Collective& collective) {
  ++called_;
  if (team_.size == 1) return;
  const collectives::Call& call = collective.call;
  const auto own = CallSignature::of(collective, *check.task);
  Signed::send(host_, team_.after(1), Topic::kCollective, {own});
  check.comparisons.push_back(
      {entry, own, Signed::expect(host_, team_.after(-1), Topic::kCollective)});
  ++crossings_[{call.kind, call.root}];
  if (call.kind != Kind::kAllToAll) return;

  PartialSum& partial = check.sums.emplace_back(PartialSum{own.call, SplitSum::of(call, team_)});
  for (int bit = 1; (team_.rank & bit) == 0 && team_.rank + bit < team_.size; bit *= 2) {
    partial.children.push_back(
        ControlMessage<SplitSum>::expect(host_, team_.rank + bit, Topic::kSplitSum));
  }
}

void Verifier::announce(PendingCheck& check, size_t entry, const Transfer& transfer) {
  const bool sends = transfer.outgoing;
  const int peer = transfer.peer;
  const uint64_t crossings = crossings_[{Kind::kAllToAll, -1}] +
                             crossings_[{Kind::kGather, sends ? peer : team_.rank}] +
                             crossings_[{Kind::kScatter, sends ? team_.rank : peer}];
  const auto own = CallSignature::of(transfer, *check.task, entry, crossings);
  Signed::send(host_, peer, sends ? Topic::kSend : Topic::kReceive, {own});
  check.comparisons.push_back(
      {entry, own, Signed::expect(host_, peer, sends ? Topic::kReceive : Topic::kSend)});
  check.acks.push_back(Count::expect(host_, peer, sends ? Topic::kReceiveRan : Topic::kSendRan));
}

// One poll that finds nothing new serves the whole pass, since it reads from every link.
bool Verifier::hasArrived(const transport::MessagePtr& message) {
  if (awaited_.empty()) host_.poll(*message);
  if (message->done()) return !message->error();
  awaited_.push_back(message);
  return false;
}

// Whether the comparison is over. Throws Fault if the calls differ.
bool Verifier::compare(Task& task, const Comparison& comparison) {
  const auto& [entry, own, message] = comparison;
  if (!hasArrived(message)) return false;
  const CallSignature& theirs = message->body();
  const int peer = message->peer;
  const auto* transfer = std::get_if<Transfer>(&task.requests[entry]);
  const bool sends = transfer != nullptr && transfer->outgoing;
  if (!own.matches(theirs)) {
    throwMismatch(team_.rank, own.describe(sends, peer), peer, theirs.describe(!sends, team_.rank));
  }
  if (transfer == nullptr) return true;

  task.routing[entry].peer = theirs.form;
  if (own.crossings == theirs.crossings) return true;
  if (!task.routed) return false;
  if (task.routing[entry].chosen == Form::kSingle) return true;
  // NCCL matches the transfers of one communicator by their order alone, and would swap the data.
  const auto side = [](bool after) {
    return concat(after ? " after" : " before", " a gather, scatter or all_to_all");
  };
  const bool isLater = own.crossings > theirs.crossings;
  throwMismatch(team_.rank, own.describe(sends, peer) + side(isLater), peer,
                theirs.describe(!sends, team_.rank) + side(!isLater));
}

// Returns whether all of them are done.
bool Verifier::passOnSums(PendingCheck& check) {
  const auto isHere = [this](const auto& message) { return hasArrived(message); };
  for (; !check.sums.empty(); check.sums.pop_front()) {
    auto& [call, sum, children] = check.sums.front();
    if (!check.comparisons.empty() || !std::ranges::all_of(children, isHere)) return false;
    for (const auto& child : children) sum.add(child->body());
    if (team_.rank == 0) {
      sum.requireZero(call, team_.size);
    } else {
      const int parent = team_.rank & (team_.rank - 1);
      ControlMessage<SplitSum>::send(host_, parent, Topic::kSplitSum, {sum});
    }
  }
  return true;
}

// Acknowledgements are matched by order, so none may pass an earlier one in its direction.
void Verifier::acknowledge(PendingCheck& check, std::set<Transfer::Direction>& held) {
  if (check.acknowledged) return;
  const Task& task = *check.task;
  check.acknowledged = task.ran;
  task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
    if (held.contains(transfer.direction())) check.acknowledged = false;
  });
  task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
    const Topic topic = transfer.outgoing ? Topic::kSendRan : Topic::kReceiveRan;
    check.acknowledged ? Count::send(host_, transfer.peer, topic, {0})
                       : void(held.insert(transfer.direction()));
  });
}

// Returns how many collectives are sound here.
uint64_t Verifier::examine() {
  std::set<Transfer::Direction> held;
  bool allSummed = true;
  bool allSound = true;
  for (PendingCheck& check : checks_) {
    Task& task = *check.task;
    std::erase_if(check.comparisons, [&](const Comparison& each) { return compare(task, each); });
    if (check.comparisons.empty()) task.committed = true;
    allSummed = allSummed && passOnSums(check);
    acknowledge(check, held);
    if (task.collectiveCount == 0) continue;
    allSound = allSound && allSummed && task.ran && check.comparisons.empty();
    if (allSound) sound_ = std::max(sound_, check.called);
  }
  return sound_;
}

// From this rank's count to the least of all ranks' counts, as far as it is known yet.
uint64_t Verifier::spread(uint64_t count) {
  for (Round& round : rounds_) {
    if (count > round.told) Count::send(host_, round.to, Topic::kTally, {round.told = count});
    while (round.heard < called_) {
      if (!round.message) round.message = Count::expect(host_, round.from, Topic::kTally);
      if (!hasArrived(round.message)) break;
      round.heard = std::exchange(round.message, nullptr)->body();
    }
    count = std::min(count, round.heard);
  }
  return count;
}

void Verifier::decide(uint64_t confirmed) {
  const auto isHere = [this](const Count::Ptr& ack) { return hasArrived(ack); };
  std::erase_if(checks_, [&](const PendingCheck& check) {
    if (!check.acknowledged || !check.comparisons.empty()) return false;
    if (check.task->collectiveCount > 0 && check.called > confirmed) return false;
    if (!std::ranges::all_of(check.acks, isHere)) return false;
    --undecided_;
    check.task->onResult(nullptr);
    return true;
  });
}

void Verifier::checkDeadlines() {
  const Time now = Clock::now();
  if (now < nextDeadline_) return;
  nextDeadline_ = kNever;
  for (const PendingCheck& check : checks_) {
    if (check.task->deadline <= now) return reportOverdue(*check.task);
    nextDeadline_ = std::min(nextDeadline_, check.task->deadline);
  }
}

void Verifier::reportOverdue(const Task& task) {
  std::set<int> peers;
  task.forEachTransfer(
      [&peers](const Transfer& transfer, size_t /*index*/) { peers.insert(transfer.peer); });
  for (int distance = 1; task.sequence != 0 && distance < team_.size; ++distance) {
    peers.insert(team_.after(distance));
  }
  if (peers.empty()) peers.insert(team_.rank);
  const std::vector<int> awaited(peers.begin(), peers.end());
  const std::string what =
      concat(task.describe(), " over NCCL timed out after ", multiworld::describe(task.timeout));
  if (task.sequence != 0) return session_.reportOverdue(task.sequence, awaited, what);
  throw Fault({Cause::kTimeout, awaited,
               concat(what, " on rank ", team_.rank, ", waiting for ", describeRanks(awaited))});
}

}  // namespace multiworld::nccl
