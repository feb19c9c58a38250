#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "nccl/call_signature.h"
#include "nccl/context.h"
#include "nccl/control_message.h"
#include "nccl/split_sum.h"

namespace multiworld::nccl {

// Gives each task its result, by control messages that no kernel waits for, and enforces deadlines.
//
// NCCL compares nothing: calls that differ hang, or mix up data. So ranks send each other the
// signatures of their calls. A collective's goes to the next rank, since any difference shows
// between some two neighbours. A transfer's goes to the other end. The split sizes of an all_to_all
// are summed up a binomial tree.
//
// A kernel's end proves little either: a peer that aborts can feed it garbage sooner than the news
// of that abort arrives. So a task succeeds only when the others have said that theirs ran too. The
// ends of a transfer acknowledge it to each other. For collectives, ranks spread the least number
// that any has run and compared, in log2(size) rounds; one such message serves many tasks.
//
// Any thread may call any method. None calls CUDA.
class Verifier {
 public:
  explicit Verifier(const Context& context);

  void add(TaskPtr task);

  // Does nothing if another thread is at it, unless told to `insist`.
  void advance(bool insist = false);

  // Sleeps until a message arrives that lets advance() do more, unless `task` has its result.
  // Returns false, at once, if no message is expected.
  bool awaitMessage(const TaskPtr& task, Time until);

  // The tasks that have no result yet, oldest first.
  std::vector<TaskPtr> open();
  bool isIdle() const { return undecided_ == 0; }
  bool hasLostResults() const { return hasLostResults_; }

 private:
  using Count = ControlMessage<uint64_t>;

  struct Comparison {
    size_t entry;
    CallSignature own;
    ControlMessage<CallSignature>::Ptr theirs;
  };

  struct PartialSum {
    collectives::Signature call;
    SplitSum sum;
    std::vector<ControlMessage<SplitSum>::Ptr> children{};
  };

  struct PendingCheck {
    TaskPtr task;
    uint64_t called = 0;  // This rank's collectives, up to the end of this task.
    bool acknowledged = false;
    std::vector<Comparison> comparisons{};
    std::list<PartialSum> sums{};
    std::vector<Count::Ptr> acks{};
  };

  struct Round {
    int to = 0;
    int from = 0;
    uint64_t told = 0;
    uint64_t heard = 0;
    Count::Ptr message{};
  };

  void admitNew();
  void announce(PendingCheck& check, size_t entry, const Collective& collective);
  void announce(PendingCheck& check, size_t entry, const Transfer& transfer);
  bool hasArrived(const transport::MessagePtr& message);
  bool compare(Task& task, const Comparison& comparison);
  bool passOnSums(PendingCheck& check);
  void acknowledge(PendingCheck& check, std::set<Transfer::Direction>& held);
  uint64_t examine();
  uint64_t spread(uint64_t count);
  void decide(uint64_t confirmed);
  void checkDeadlines();
  void reportOverdue(const Task& task);

  control::Session& session_;
  host::Engine& host_;
  const collectives::Team team_;
  std::atomic<size_t> undecided_ = 0;
  std::atomic<bool> hasLostResults_ = false;

  std::mutex newMutex_;  // Guards new_. Taken last.
  std::vector<TaskPtr> new_;

  std::mutex mutex_;  // Guards the rest.
  std::list<PendingCheck> checks_;
  std::vector<Round> rounds_;
  uint64_t called_ = 0;
  uint64_t sound_ = 0;  // How many collectives have run here and passed their comparisons.
  Time nextDeadline_ = kNever;

  // The collectives that NCCL carries as transfers, counted by kind and root.
  std::map<std::pair<collectives::Kind, int>, uint64_t> crossings_;

  // What the last advance() found missing.
  std::vector<std::shared_ptr<Operation>> awaited_;
};

}  // namespace multiworld::nccl
