#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/operation.h"
#include "collectives/algorithms.h"
#include "host/link_set.h"
#include "host/wait_tracker.h"

namespace multiworld::host {

// One call of a collective, and the schedule that carries it out.
struct CollectiveOp : Operation {
  // Throws TypeError if the reduction is not defined for the dtype.
  CollectiveOp(collectives::Call made, collectives::Team team)
      : call(std::move(made)),
        signature(collectives::Signature::of(call)),
        schedule(scheduleFor(call, team)) {}

  // Such as "barrier() as collective 7".
  std::string describe() const override;

  const collectives::Call call;
  const collectives::Signature signature;
  collectives::Schedule schedule;
  // Unlike `sequence`, this counts only host collectives: ranks may interleave NCCL's differently.
  uint64_t hostSequence = 0;
  bool held = false;  // The inputs are not ready, so this collective and all later ones wait.
};

// Runs an epoch's collectives over its kCollectives links, one at a time and in order.
//
// Every rank derives the same messages from the same call, so there is no matching or buffering: a
// message stays in its link until its step begins. The executor finishes only the collectives that
// succeed. If a method throws, the owner must destroy the executor and fail the others. Guarded by
// the engine's lock.
class Executor {
 public:
  Executor(int rank, LinkSet& links, WaitTracker& waits)
      : rank_(rank), links_(links), waits_(waits) {}

  void post(std::shared_ptr<CollectiveOp> collective) { queue_.push_back(std::move(collective)); }

  // Moves a bounded amount on each link of the open steps. Returns whether anything moved.
  bool advance();

  // Calls Link::requestWakeup() for every event that would let advance() make progress.
  void requestWakeup();

  // The peers that the oldest open step waits for.
  std::vector<int> awaited() const;

  // Tells the WaitTracker what the front collective waits for. Call it when nothing can move.
  void reportWait();

  // Those of the awaited peers whose links have ended.
  std::vector<int> disconnectedPeers() const;

 private:
  // Precedes every message on the wire.
  struct Header {
    collectives::Signature signature;
    uint32_t number = 0;  // The low half of CollectiveOp::hostSequence.
    Delay delay{};
    uint64_t bytes = 0;
  };

  struct StepIo {
    int peer = 0;
    size_t bytes = 0;
    Header header{};
    Link* link = nullptr;
    size_t moved = 0;  // Bytes of the header and the body together.

    bool done() const { return moved == sizeof header + bytes; }
    size_t bodyMoved() const { return moved - std::min(moved, sizeof header); }
  };

  struct OpenStep {
    collectives::Step step;
    std::vector<StepIo> sends;
    std::vector<StepIo> receives;
    size_t copied = 0;

    bool done() const;
    size_t receivable(size_t index) const;
    bool copy();
  };

  std::span<const OpenStep> openSteps() const { return {steps_.data(), open_}; }
  bool beginSteps();
  void begin(const collectives::Step& step);
  bool endSteps();
  bool takeTurn(StepIo& transfer, bool outgoing);
  bool send(StepIo& transfer, const collectives::Send& send);
  bool receive(OpenStep& open, size_t index);
  void check(const StepIo& transfer) const;

  const int rank_;
  LinkSet& links_;
  WaitTracker& waits_;
  std::deque<std::shared_ptr<CollectiveOp>> queue_;

  // The first `open_` are the steps of queue_.front() that have begun and not ended, oldest first.
  // The rest are kept for their vectors' memory.
  std::vector<OpenStep> steps_;
  size_t open_ = 0;

  // The calls of advance() so far, and for each peer and direction the last that served it.
  uint64_t pass_ = 0;
  std::vector<uint64_t> lastPass_;
};

}  // namespace multiworld::host
