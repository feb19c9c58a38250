#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "nccl/communicator.h"
#include "nccl/context.h"
#include "nccl/control_message.h"

namespace multiworld::nccl {

// Forms one communicator. Each member introduces itself to the root, which is the communicator's
// rank 0. The root checks that all have one version of NCCL and a GPU each, and sends them an id.
//
// A member that leaves meanwhile makes this fail with Cause::kLeft. That does not revoke the epoch,
// which may never need the communicator; every other failure does.
class Connector {
 public:
  Connector(const Context& context, const Members& members, Communicator& communicator)
      : context_(context), members_(members), communicator_(communicator) {}

  // Blocks until the outcome is known, or for as long as NCCL ignores an abort. Later calls do
  // nothing.
  void run();

  // Done once connecting is over. Its error is a Fault.
  const Operation& outcome() const { return outcome_; }
  bool hasSucceeded() const { return outcome_.done() && !outcome_.error(); }

  bool isInsideNccl() const { return insideNccl_ && !outcome_.done(); }

  // Whether some member has left, or connecting has taken unusually long.
  bool isStalled() const;

  // A caller waits for the outcome, and no longer than `timeout`.
  void limit(Duration timeout);

  // For the watchdog, since run() cannot look up while it is inside NCCL. `needed` tells whether a
  // task waits for the communicator.
  void watch(bool needed);

  // Whether NCCL may pass data between this member and `peer` through the process of `third`. It
  // needs success.
  bool mayRelayThrough(int third, int peer) const;

 private:
  struct Introduction;

  Introduction introduce() const;
  UniqueId serveAsRoot();
  UniqueId askRoot();
  void requireCompatible(const std::vector<Introduction>& all) const;
  void requireEveryone() const;
  void pause() const;
  void conclude(const std::optional<Failure>& failure);

  template <typename Item>
  std::vector<Item> receive(int peer, Topic topic, size_t count = 1) const;

  const Context& context_;
  const Members& members_;
  Communicator& communicator_;
  std::atomic<Time> start_ = kNever;
  std::vector<uint64_t> hosts_;  // By rank, as NCCL tells hosts apart. Published by outcome_.

  std::atomic<Time> deadline_ = kNever;
  std::atomic<bool> insideNccl_ = false;
  std::atomic<bool> concluded_ = false;
  Operation outcome_;
  std::optional<Time> warnAt_;  // The watchdog's.
};

// Throws the Fault for a peer that runs release 0.3.0, if one has sent this member a message.
void refuseOldPeers(const Context& context);

}  // namespace multiworld::nccl
