#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "control/session.h"
#include "nccl/letter.h"
#include "nccl/task.h"

namespace multiworld::nccl {

// Gives each task its verdict, by letters that no kernel waits for.
//
// NCCL compares nothing: calls that differ hang, or mix up data. So ranks send each other claims of
// what they called. A collective's goes to the next rank, since any difference shows between some
// two neighbours. A transfer's goes to the other end. So does that of each block of a gather,
// scatter or all_to_all, and in the same queue: to NCCL these are transfers too, matched by order.
//
// A kernel's end proves little either: a peer that aborts can feed it garbage sooner than the news
// of that abort arrives. So a task succeeds only when the others have said that theirs ran too. The
// ends of a transfer swap receipts. For collectives, ranks spread the least number that any has run
// and compared, in log2(size) rounds; being counts, these letters serve many tasks at once.
//
// Any thread may call any method. None makes a CUDA call, or waits for a peer.
class Auditor {
 public:
  Auditor(control::Session& session, host::Engine& host);

  void add(TaskPtr task);

  // Does nothing if another thread is at it, unless told to `insist`.
  void advance(bool insist = false);

  // The tasks that have no verdict yet, oldest first.
  std::vector<TaskPtr> open();
  bool isIdle() const { return undecided_ == 0; }

 private:
  struct Claim {
    collectives::Signature signature;  // For a transfer, only the dtype.
    uint64_t bytes = 0;
    int32_t tag = 0;
    int32_t flat = 0;
    uint64_t batch = 0;  // The collectives in one group, from all of which NCCL picks its schedule.

    bool isTransfer() const { return signature.kind == collectives::Kind{}; }
    bool operator==(const Claim&) const = default;
  };

  struct Comparison {
    Topic topic;  // Of the letter.
    Claim expected;
    Letter<Claim>::Ptr letter;
  };

  struct Case {
    TaskPtr task;
    uint64_t called = 0;   // This rank's collectives, up to the end of this task.
    bool vouched = false;  // Our receipts are out.
    std::vector<Comparison> comparisons{};
    std::vector<Letter<uint64_t>::Ptr> receipts{};
  };

  struct Round {
    int to = 0;
    int from = 0;
    uint64_t told = 0;
    uint64_t heard = 0;
    Letter<uint64_t>::Ptr letter{};
  };

  void admitNew();
  void claim(Case& opened, const Collective& collective);
  void claim(Case& opened, const Transfer& transfer);
  void expect(Case& opened, int peer, Topic topic, const Claim& expected);
  bool compare(Case& pending);
  static std::string describe(Topic topic, const Claim& claim, int other, bool own);
  void vouch(Case& pending);
  uint64_t examine();
  uint64_t spread(uint64_t count);
  void decide(uint64_t confirmed);
  void checkDeadlines();
  void reportOverdue(const Task& task);

  control::Session& session_;
  host::Engine& host_;
  const collectives::Team team_;
  std::atomic<size_t> undecided_ = 0;

  std::mutex newMutex_;  // Guards new_. Taken last.
  std::vector<TaskPtr> new_;

  std::mutex mutex_;  // Guards the rest.
  std::deque<Case> cases_;
  std::vector<Round> rounds_;
  uint64_t called_ = 0;
  uint64_t sound_ = 0;  // How many collectives have run here and passed their comparisons.
  Time nextDeadline_ = kNever;
};

}  // namespace multiworld::nccl
