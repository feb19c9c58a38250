#include "nccl/verifier.h"

#include <algorithm>
#include <utility>

namespace multiworld::nccl {

using collectives::Kind;
using SignatureMessage = ControlMessage<CallSignature>;

Verifier::Verifier(const Context& context)
    : session_(*context.session), host_(*context.host), team_{context.rank(), context.size()} {
  for (int distance = 1; distance < team_.size; distance *= 2) {
    rounds_.push_back({team_.after(distance), team_.after(-distance)});
  }
}

void Verifier::add(TaskPtr task) {
  const std::lock_guard lock(incomingMutex_);
  incoming_.push_back(std::move(task));
  ++numPending_;
}

std::vector<TaskPtr> Verifier::pending() {
  std::vector<TaskPtr> tasks;
  const std::lock_guard lock(mutex_);
  for (const PendingCheck& check : checks_) tasks.push_back(check.task);
  const std::lock_guard incomingLock(incomingMutex_);
  tasks.insert(tasks.end(), incoming_.begin(), incoming_.end());
  return tasks;
}

void Verifier::advance(bool blocking) {
  if (isIdle()) return;
  const auto lock =
      blocking ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock) return;
  awaited_.clear();
  try {
    announceIncoming();
    completeVerified(minOverRanks(checkLocally()));
    showOldest();
    checkDeadlines();
  } catch (const Fault& fault) {
    session_.revoke(fault.failure);
  }
  const auto ending = session_.status().endError();
  if (!ending) return;
  std::erase_if(checks_, [&](const PendingCheck& check) {
    if (check.task->committed || check.task->collectiveCount > 0) hasLostResults_ = true;
    if (!check.task->launched.done()) return false;
    --numPending_;
    check.task->onResult(std::make_exception_ptr(*ending));
    return true;
  });
  waits_.onEnd();
}

bool Verifier::awaitMessage(const TaskPtr& task, Time until) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Operation>> awaited = awaited_;
  lock.unlock();
  if (awaited.empty()) return false;
  awaited.push_back(task);  // Another thread may just have completed the task.
  host_.waitAny(awaited, until);
  return true;
}

void Verifier::announceIncoming() {
  std::unique_lock lock(incomingMutex_);
  // Signatures must be sent in call order and include the form, so stop at the first unknown form.
  const auto end = std::ranges::find_if(incoming_, [this](const TaskPtr& task) {
    return task->form == Form::kUnknown && !session_.status().ended();
  });
  const std::vector<TaskPtr> tasks(incoming_.begin(), end);
  incoming_.erase(incoming_.begin(), end);
  lock.unlock();
  for (const TaskPtr& task : tasks) {
    PendingCheck& check = checks_.emplace_back(PendingCheck{task, Clock::now()});
    if (session_.status().ended()) continue;
    for (size_t index = 0; index < task->requests.size(); ++index) {
      std::visit([&](const auto& each) { announce(check, index, each); }, task->requests[index]);
    }
    check.lastCollective = numCollectives_;
    nextDeadline_ = std::min(nextDeadline_, task->deadline);
  }
}

void Verifier::announce(PendingCheck& check, size_t index, const Collective& collective) {
  ++numCollectives_;
  if (team_.size == 1) return;
  const collectives::Call& call = collective.call;
  const auto own = CallSignature::of(collective, *check.task);
  SignatureMessage::send(host_, team_.after(1), Topic::kCollective, {own});
  check.comparisons.push_back(
      {index, own, SignatureMessage::expect(host_, team_.after(-1), Topic::kCollective)});
  ++p2pCollectives_[{call.kind, call.root}];
  if (call.kind != Kind::kAllToAll) return;

  PartialSum& partial = check.sums.emplace_back(PartialSum{own.call, SplitSum::of(call, team_)});
  for (int bit = 1; (team_.rank & bit) == 0 && team_.rank + bit < team_.size; bit *= 2) {
    partial.children.push_back(
        ControlMessage<SplitSum>::expect(host_, team_.rank + bit, Topic::kSplitSum));
  }
}

void Verifier::announce(PendingCheck& check, size_t index, const Transfer& transfer) {
  const bool sends = transfer.outgoing;
  const int peer = transfer.peer;
  const uint64_t priorP2pCollectives = p2pCollectives_[{Kind::kAllToAll, -1}] +
                                       p2pCollectives_[{Kind::kGather, sends ? peer : team_.rank}] +
                                       p2pCollectives_[{Kind::kScatter, sends ? team_.rank : peer}];
  const auto own = CallSignature::of(transfer, *check.task, index, priorP2pCollectives);
  SignatureMessage::send(host_, peer, sends ? Topic::kSend : Topic::kReceive, {own});
  check.comparisons.push_back(
      {index, own, SignatureMessage::expect(host_, peer, sends ? Topic::kReceive : Topic::kSend)});
  check.acks.push_back(
      AckMessage::expect(host_, peer, sends ? Topic::kReceiveAck : Topic::kSendAck));
}

// A poll reads from every link, so once one has not found its message, the rest of this advance()
// does not poll again.
bool Verifier::hasArrived(const transport::MessagePtr& message) {
  if (awaited_.empty()) host_.poll(*message);
  if (message->done()) return !message->error();
  awaited_.push_back(message);
  return false;
}

// Returns whether the comparison has finished. Throws a Fault if the calls differ.
bool Verifier::compare(Task& task, const Comparison& comparison) {
  const auto& [index, own, message] = comparison;
  if (!hasArrived(message)) return false;
  const CallSignature& theirs = message->body();
  const int peer = message->peer;
  const auto* transfer = std::get_if<Transfer>(&task.requests[index]);
  const bool sends = transfer != nullptr && transfer->outgoing;
  if (!own.matches(theirs)) {
    throwMismatch(team_.rank, own.describe(sends, peer), peer, theirs.describe(!sends, team_.rank));
  }
  if (transfer == nullptr) return true;

  task.routing[index].peer = theirs.form;
  if (own.priorP2pCollectives == theirs.priorP2pCollectives) return true;
  if (!task.routed) return false;
  if (task.routing[index].chosen == Form::kSingle) return true;
  // NCCL matches a communicator's sends and receives by order alone, so it would swap this
  // transfer's data with the collective's.
  const auto side = [](bool after) {
    return concat(after ? " after" : " before", " a gather, scatter or all_to_all");
  };
  const bool isLater = own.priorP2pCollectives > theirs.priorP2pCollectives;
  throwMismatch(team_.rank, own.describe(sends, peer) + side(isLater), peer,
                theirs.describe(!sends, team_.rank) + side(!isLater));
}

// Adds the children's SplitSums to this rank's and sends the total to the parent, or checks it on
// rank 0. Returns whether that is done for every all_to_all of the task.
bool Verifier::reduceSums(PendingCheck& check) {
  const auto arrived = [this](const auto& message) { return hasArrived(message); };
  for (; !check.sums.empty(); check.sums.pop_front()) {
    auto& [call, sum, children] = check.sums.front();
    if (!check.comparisons.empty() || !std::ranges::all_of(children, arrived)) return false;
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

// Acks are matched by order, so an ack must not overtake an earlier one in the same direction.
// `blocked` holds the directions in which an earlier ack has yet to be sent.
void Verifier::acknowledge(PendingCheck& check, std::set<Transfer::Direction>& blocked) {
  if (check.acknowledged) return;
  const Task& task = *check.task;
  check.acknowledged = task.completedLocally;
  task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
    if (blocked.contains(transfer.direction())) check.acknowledged = false;
  });
  task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
    if (check.acknowledged) {
      AckMessage::send(host_, transfer.peer,
                       transfer.outgoing ? Topic::kSendAck : Topic::kReceiveAck, {0});
    } else {
      blocked.insert(transfer.direction());
    }
  });
}

// Compares signatures and sends sums and acks. Returns how many collectives have completed and
// matched on this rank.
uint64_t Verifier::checkLocally() {
  std::set<Transfer::Direction> blocked;
  bool allSummed = true;
  bool allVerified = true;
  for (PendingCheck& check : checks_) {
    Task& task = *check.task;
    std::erase_if(check.comparisons, [&](const Comparison& each) {
      if (!compare(task, each)) return false;
      const bool isTransfer = std::holds_alternative<Transfer>(task.requests[each.index]);
      waits_.onSignature(task, check.since, each.theirs->peer, isTransfer, check.lastCollective);
      return true;
    });
    if (check.comparisons.empty()) task.committed = true;
    allSummed = allSummed && reduceSums(check);
    acknowledge(check, blocked);
    if (task.collectiveCount == 0) continue;
    allVerified = allVerified && allSummed && task.completedLocally && check.comparisons.empty();
    if (allVerified) verified_ = std::max(verified_, check.lastCollective);
  }
  return verified_;
}

// Takes this rank's count of verified collectives, and returns the best lower bound known so far on
// the minimum over all ranks.
uint64_t Verifier::minOverRanks(uint64_t count) {
  for (Round& round : rounds_) {
    if (count > round.sentCount) {
      round.sentCount = count;
      CountMessage::send(host_, round.to, Topic::kVerifiedCount, {Count{count, waits_.lateness()}});
    }
    while (round.receivedCount < numCollectives_) {
      if (!round.message) {
        round.message = CountMessage::expect(host_, round.from, Topic::kVerifiedCount);
      }
      if (!hasArrived(round.message)) break;
      const Count received = std::exchange(round.message, nullptr)->body();
      round.receivedCount = received.verified;
      waits_.merge(received.lateness);
    }
    count = std::min(count, round.receivedCount);
  }
  return count;
}

void Verifier::completeVerified(uint64_t confirmed) {
  const auto arrived = [this](const AckMessage::Ptr& ack) { return hasArrived(ack); };
  std::erase_if(checks_, [&](const PendingCheck& check) {
    if (!check.acknowledged || !check.comparisons.empty()) return false;
    if (check.task->collectiveCount > 0 && check.lastCollective > confirmed) return false;
    if (!std::ranges::all_of(check.acks, arrived)) return false;
    if (check.task->collectiveCount > 0)
      waits_.onCollectivesDone(check.lastCollective, check.since);
    --numPending_;
    check.task->onResult(nullptr);
    return true;
  });
}

// A receive that was posted ahead holds nobody up until the program waits for it.
void Verifier::showOldest() {
  if (session_.status().ended()) return;
  const auto oldest = std::ranges::find_if(checks_, [](const PendingCheck& check) {
    return check.task->collectiveCount > 0 || check.task->committed;
  });
  oldest == checks_.end() ? waits_.setOldest(nullptr, {})
                          : waits_.setOldest(oldest->task.get(), oldest->since);
}

void Verifier::checkDeadlines() {
  const Time now = Clock::now();
  if (now < nextDeadline_) return;
  nextDeadline_ = kNever;
  for (const PendingCheck& check : checks_) {
    if (check.task->deadline <= now) return reportTimeout(*check.task);
    nextDeadline_ = std::min(nextDeadline_, check.task->deadline);
  }
}

void Verifier::reportTimeout(const Task& task) {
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
  if (task.sequence != 0) return session_.reportTimeout(task.sequence, awaited, what);
  throw Fault({Cause::kTimeout, awaited,
               concat(what, " on rank ", team_.rank, ", waiting for ", describeRanks(awaited))});
}

}  // namespace multiworld::nccl
