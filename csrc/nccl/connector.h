#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "nccl/communicator.h"
#include "nccl/context.h"
#include "nccl/control_message.h"

namespace multiworld::nccl {

// Bootstraps one communicator. Each member sends a PeerInfo to the root, which is the
// communicator's rank 0. The root checks that all members have the same NCCL version and distinct
// GPUs, and replies with the ncclUniqueId.
//
// If a member leaves meanwhile, the bootstrap fails with Cause::kLeft. That does not revoke the
// epoch, which may never need this communicator. Every other failure revokes the epoch.
class Connector {
 public:
  Connector(const Context& context, const Members& members, Communicator& communicator)
      : context_(context), members_(members), communicator_(communicator) {}

  // Runs the bootstrap. Blocks until the outcome is known, or longer if NCCL ignores an abort. Only
  // the first call has an effect.
  void run();

  // Completes when the bootstrap has ended. Its error, if any, is a Fault.
  const Operation& outcome() const { return outcome_; }
  bool hasSucceeded() const { return outcome_.done() && !outcome_.error(); }

  bool isInsideNccl() const { return insideNccl_ && !outcome_.done(); }

  // Whether the bootstrap has failed, as it does when a member leaves, or is taking unusually long.
  bool isStalled() const;

  // Makes the bootstrap fail if it has not ended after `timeout`, for a caller that waits for it.
  void setTimeout(Duration timeout);

  // Checks for departures and timeouts on the watchdog's thread, because run() cannot while it is
  // blocked inside NCCL. `needed` is true if a task is waiting for the communicator.
  void watch(bool needed);

  // Whether NCCL may relay data between this member and `peer` through the process of rank `third`.
  // Requires hasSucceeded().
  bool mayRelayThrough(int third, int peer) const;

 private:
  struct PeerInfo;

  PeerInfo localPeerInfo() const;
  UniqueId bootstrapRoot();
  UniqueId bootstrapNonRoot();
  void requireCompatible(const std::vector<PeerInfo>& all) const;
  void requireAllPresent() const;
  void backOff() const;
  void finish(const std::optional<Failure>& failure);

  template <typename Item>
  std::vector<Item> receive(int peer, Topic topic, size_t count = 1) const;

  const Context& context_;
  const Members& members_;
  Communicator& communicator_;
  std::atomic<Time> start_ = kNever;
  // Each rank's host id, which like NCCL's honours NCCL_HOSTID. Published by outcome_.
  std::vector<uint64_t> hosts_;

  std::atomic<Time> deadline_ = kNever;
  std::atomic<bool> insideNccl_ = false;
  std::atomic<bool> finished_ = false;
  Operation outcome_;
  std::optional<Time> warnAt_;  // Only watch() uses it.
};

}  // namespace multiworld::nccl
