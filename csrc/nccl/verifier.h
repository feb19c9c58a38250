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
#include "nccl/wait_tracker.h"

namespace multiworld::nccl {

// Decides each task's result and enforces deadlines. It uses control messages between the hosts,
// for which no kernel ever waits.
//
// NCCL does not check that calls match, and mismatched calls hang or corrupt data. So ranks
// exchange call signatures. A collective's signature goes to the next rank in a ring, since any
// mismatch shows up between some two neighbours. A transfer's signature goes to its peer. The split
// sizes of an all_to_all are checked by summing a SplitSum up a binomial tree.
//
// The end of a kernel does not prove success either: a peer that aborts can feed it garbage before
// this rank learns of the abort. So a task succeeds only after the peers have confirmed that their
// kernels completed too. The two ends of a transfer send each other an ack. For collectives, each
// rank counts those that have completed and matched locally, and the ranks compute the minimum
// count by dissemination in log2(size) rounds. One such message can confirm many tasks.
//
// Any thread may call any method. No method calls CUDA.
class Verifier {
 public:
  explicit Verifier(const Context& context);

  void add(TaskPtr task);

  // Sends and processes control messages, and completes the tasks whose results are known. If
  // another thread is already doing so, returns at once unless `blocking` is true.
  void advance(bool blocking = false);

  // Blocks until a message that advance() needs has arrived, `task` is done, or `until` has passed.
  // Returns false at once if no message is expected.
  bool awaitMessage(const TaskPtr& task, Time until);

  // The tasks that have no result yet, oldest first.
  std::vector<TaskPtr> pending();
  bool isIdle() const { return numPending_ == 0; }
  bool hasLostResults() const { return hasLostResults_; }

 private:
  struct Count {
    uint64_t verified = 0;
    Lateness lateness;
  };

  using CountMessage = ControlMessage<Count>;
  using AckMessage = ControlMessage<uint64_t>;

  struct Comparison {
    size_t index;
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
    Time since;
    uint64_t lastCollective = 0;  // The value of numCollectives_ after this task.
    bool acknowledged = false;
    std::vector<Comparison> comparisons{};
    std::list<PartialSum> sums{};
    std::vector<AckMessage::Ptr> acks{};
  };

  // One round of the dissemination, with the latest count sent and received.
  struct Round {
    int to = 0;
    int from = 0;
    uint64_t sentCount = 0;
    uint64_t receivedCount = 0;
    CountMessage::Ptr message{};
  };

  void announceIncoming();
  void announce(PendingCheck& check, size_t index, const Collective& collective);
  void announce(PendingCheck& check, size_t index, const Transfer& transfer);
  bool hasArrived(const transport::MessagePtr& message);
  bool compare(Task& task, const Comparison& comparison);
  bool reduceSums(PendingCheck& check);
  void acknowledge(PendingCheck& check, std::set<Transfer::Direction>& blocked);
  uint64_t checkLocally();
  uint64_t minOverRanks(uint64_t count);
  void completeVerified(uint64_t confirmed);
  void showOldest();
  void checkDeadlines();
  void reportTimeout(const Task& task);

  control::Session& session_;
  host::Engine& host_;
  const collectives::Team team_;
  std::atomic<size_t> numPending_ = 0;
  std::atomic<bool> hasLostResults_ = false;

  std::mutex incomingMutex_;  // Guards incoming_. Taken after mutex_.
  std::vector<TaskPtr> incoming_;

  std::mutex mutex_;  // Guards the fields below.
  std::list<PendingCheck> checks_;
  std::vector<Round> rounds_;
  uint64_t numCollectives_ = 0;
  uint64_t verified_ = 0;  // How many collectives have completed and matched on this rank.
  Time nextDeadline_ = kNever;
  WaitTracker waits_{session_};

  // The number of collectives by kind and root, read for those that use ncclSend and ncclRecv.
  std::map<std::pair<collectives::Kind, int>, uint64_t> p2pCollectives_;

  // The messages that had not arrived at the last advance().
  std::vector<std::shared_ptr<Operation>> awaited_;
};

}  // namespace multiworld::nccl
