#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "base/operation.h"
#include "collectives/algorithms.h"
#include "host/link_set.h"

namespace multiworld::host {

struct Collective : Operation {
  // Throws TypeError.
  Collective(collectives::Call made, collectives::Team team)
      : call(std::move(made)),
        signature(collectives::Signature::of(call)),
        schedule(scheduleFor(call, team)) {}

  // Such as "collective 7, barrier()".
  std::string describe() const;

  const collectives::Call call;
  const collectives::Signature signature;
  collectives::Schedule schedule;
  uint64_t number = 0;  // Among the host's. Ranks may interleave these and NCCL's differently.
  uint64_t roll = 0;    // Among all the epoch's, for a roll call.
  bool held = false;    // Its inputs are not ready, so it and all after it wait.
};

// Runs an epoch's collectives over its kCollectives links, one at a time and in order.
//
// Every rank derives the same messages from the same call, so a link needs no matching and no
// buffering: a message waits in it until its step comes. It finishes the collectives that succeed.
// After it has thrown, destroy it and fail the rest. Guarded by the engine's lock.
class Executor {
 public:
  Executor(int rank, LinkSet& links) : rank_(rank), links_(links) {}

  void post(std::shared_ptr<Collective> collective) { queue_.push_back(std::move(collective)); }

  // Moves a bounded amount on each link of the current step. Returns whether anything moved.
  bool advance();

  // Link::expect, for everything that advance() could do more with.
  void expect();

  // The peers that the current step waits for, and those of them whose links have ended.
  std::vector<int> awaited() const;
  std::vector<int> stranded() const;

 private:
  // Precedes every message.
  struct Header {
    collectives::Signature signature;
    uint64_t number = 0;
    uint64_t bytes = 0;
  };

  struct Transfer {
    int peer = 0;
    size_t bytes = 0;
    Header header{};
    Link* link = nullptr;
    size_t moved = 0;  // The header included.

    bool done() const { return moved == sizeof header + bytes; }
    size_t bodyMoved() const { return moved - std::min(moved, sizeof header); }
  };

  void beginStep();
  bool isReady(Transfer& transfer);
  bool send(Transfer& transfer, const collectives::Send& send);
  bool receive(size_t index);
  size_t receivable(size_t index) const;
  void check(const Transfer& transfer) const;
  bool copy();

  const int rank_;
  LinkSet& links_;
  std::deque<std::shared_ptr<Collective>> queue_;

  // The current step, of the front of queue_.
  const collectives::Step* step_ = nullptr;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  size_t copied_ = 0;
};

}  // namespace multiworld::host
