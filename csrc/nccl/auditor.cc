#include "nccl/auditor.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"

namespace multiworld::nccl {

using Count = Letter<uint64_t>;

Auditor::Auditor(control::Session& session, host::Engine& host)
    : session_(session), host_(host), team_{session.rank(), session.view().size()} {
  for (int distance = 1; distance < team_.size; distance *= 2) {
    rounds_.push_back({team_.after(distance), team_.after(-distance)});
  }
}

void Auditor::add(TaskPtr task) {
  const std::lock_guard lock(newMutex_);
  new_.push_back(std::move(task));
  ++undecided_;
}

std::vector<TaskPtr> Auditor::open() {
  std::vector<TaskPtr> tasks;
  const std::lock_guard lock(mutex_);
  for (const Case& pending : cases_) {
    if (!pending.task->done()) tasks.push_back(pending.task);
  }
  const std::lock_guard newLock(newMutex_);
  tasks.insert(tasks.end(), new_.begin(), new_.end());
  return tasks;
}

void Auditor::advance(bool insist) {
  if (isIdle()) return;
  const auto lock = insist ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock) return;
  try {
    admitNew();
    decide(spread(examine()));
    checkDeadlines();
  } catch (const Fault& fault) {
    session_.revoke(fault.failure);
  }
  const auto ending = session_.fate().ending();
  for (; !cases_.empty(); cases_.pop_front()) {
    Task& task = *cases_.front().task;
    if (task.done()) continue;
    if (!ending || !task.launched.done()) break;
    --undecided_;
    task.finish(std::make_exception_ptr(*ending));
  }
}

void Auditor::admitNew() {
  std::unique_lock lock(newMutex_);
  const std::vector<TaskPtr> tasks = std::exchange(new_, {});
  lock.unlock();
  for (const TaskPtr& task : tasks) {
    Case& opened = cases_.emplace_back(Case{task});
    for (const Entry& entry : task->entries) {
      std::visit([&](const auto& each) { claim(opened, each); }, entry);
    }
    opened.called = called_;
    nextDeadline_ = std::min(nextDeadline_, task->deadline);
  }
}

void Auditor::claim(Case& opened, const Collective& collective) {
  ++called_;
  if (team_.size == 1) return;
  const collectives::Call& call = collective.call;
  const Claim own{.signature = collectives::Signature::of(call),
                  .flat = collective.flat ? 1 : 0,
                  .batch = opened.task->collectiveCount};
  Letter<Claim>::send(host_, team_.after(1), Topic::kCollective, own);
  expect(opened, team_.after(-1), Topic::kCollective, own);
  for (const Transfer& block : transfersOf(call)) {
    if (block.peer == team_.rank) continue;
    const Claim about{own.signature, block.buffer.size()};
    block.outgoing ? Letter<Claim>::send(host_, block.peer, Topic::kSend, about)
                   : expect(opened, block.peer, Topic::kSend, about);
  }
}

void Auditor::claim(Case& opened, const Transfer& transfer) {
  const Claim own{{.dtype = transfer.dtype}, transfer.buffer.size(), transfer.tag};
  const bool sends = transfer.outgoing;
  Letter<Claim>::send(host_, transfer.peer, sends ? Topic::kSend : Topic::kReceive, own);
  expect(opened, transfer.peer, sends ? Topic::kReceive : Topic::kSend, own);
  opened.receipts.push_back(
      Count::expect(host_, transfer.peer, sends ? Topic::kReceiveRan : Topic::kSendRan));
}

void Auditor::expect(Case& opened, int peer, Topic topic, const Claim& expected) {
  opened.comparisons.push_back({topic, expected, Letter<Claim>::expect(host_, peer, topic)});
}

// Whether all the claims have come. Throws Fault for one that differs.
bool Auditor::compare(Case& pending) {
  std::erase_if(pending.comparisons, [this](const Comparison& comparison) {
    const auto& [topic, expected, letter] = comparison;
    if (!letter->hasArrived(host_)) return false;
    if (letter->body == expected) return true;
    throwMismatch(team_.rank, describe(topic, expected, letter->peer, true), letter->peer,
                  describe(topic, letter->body, team_.rank, false));
  });
  if (pending.comparisons.empty()) pending.task->committed = true;
  return pending.comparisons.empty();
}

std::string Auditor::describe(Topic topic, const Claim& claim, int other, bool own) {
  const collectives::Signature& signature = claim.signature;
  if (topic == Topic::kCollective) {
    return concat(signature.describe(), claim.flat != 0 ? " on one flat tensor" : "",
                  claim.batch > 1 ? concat(" in a batch of ", claim.batch) : "");
  }
  if (!claim.isTransfer()) {
    return concat(signature.describe(), own ? " to get " : " to send ",
                  claim.bytes / sizeOf(signature.dtype), " elements ", own ? "from" : "to",
                  " rank ", other);
  }
  return describeTransfer((topic == Topic::kSend) != own, other, claim.tag, signature.dtype,
                          claim.bytes);
}

void Auditor::vouch(Case& pending) {
  if (std::exchange(pending.vouched, true)) return;
  for (const Entry& entry : pending.task->entries) {
    if (const auto* transfer = std::get_if<Transfer>(&entry)) {
      Count::send(host_, transfer->peer, transfer->outgoing ? Topic::kSendRan : Topic::kReceiveRan,
                  0);
    }
  }
}

// Kernels run in order, so nothing behind one that has not run can hang or end.
uint64_t Auditor::examine() {
  bool allSound = true;
  for (Case& pending : cases_) {
    const bool compared = compare(pending);
    if (!pending.task->ran) break;
    vouch(pending);
    if (pending.task->collectiveCount == 0) continue;
    allSound = allSound && compared;
    if (allSound) sound_ = std::max(sound_, pending.called);
  }
  return sound_;
}

// From this rank's count to the least of all ranks' counts, as far as it is known yet.
uint64_t Auditor::spread(uint64_t count) {
  for (Round& round : rounds_) {
    if (count > round.told) Count::send(host_, round.to, Topic::kTally, round.told = count);
    while (round.heard < called_) {
      if (!round.letter) round.letter = Count::expect(host_, round.from, Topic::kTally);
      if (!round.letter->hasArrived(host_)) break;
      round.heard = std::exchange(round.letter, nullptr)->body;
    }
    count = std::min(count, round.heard);
  }
  return count;
}

void Auditor::decide(uint64_t confirmed) {
  const auto hasArrived = [this](const Count::Ptr& letter) { return letter->hasArrived(host_); };
  for (Case& pending : cases_) {
    if (!pending.vouched) break;
    if (pending.task->done() || !pending.comparisons.empty()) continue;
    if (pending.task->collectiveCount > 0 && pending.called > confirmed) continue;
    if (!std::ranges::all_of(pending.receipts, hasArrived)) continue;
    --undecided_;
    pending.task->finish();
  }
}

void Auditor::checkDeadlines() {
  const Time now = Clock::now();
  if (now < nextDeadline_) return;
  nextDeadline_ = kNever;
  for (const Case& pending : cases_) {
    if (pending.task->done()) continue;
    if (pending.task->deadline <= now) return reportOverdue(*pending.task);
    nextDeadline_ = std::min(nextDeadline_, pending.task->deadline);
  }
}

void Auditor::reportOverdue(const Task& task) {
  std::set<int> peers;
  for (const Entry& entry : task.entries) {
    if (const auto* transfer = std::get_if<Transfer>(&entry)) peers.insert(transfer->peer);
  }
  for (int distance = 1; task.number != 0 && distance < team_.size; ++distance) {
    peers.insert(team_.after(distance));
  }
  if (peers.empty()) peers.insert(team_.rank);
  const std::vector<int> awaited(peers.begin(), peers.end());
  const std::string what =
      concat(task.describe(), " over NCCL timed out after ", multiworld::describe(task.timeout));
  if (task.number != 0) return session_.reportOverdue(task.number, awaited, what);
  throw Fault({Cause::kTimeout, awaited,
               concat(what, " on rank ", team_.rank, ", waiting for ", describeRanks(awaited))});
}

}  // namespace multiworld::nccl
