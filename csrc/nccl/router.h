#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/launcher.h"

namespace multiworld::nccl {

// Assigns each request of a task to a communicator, and orders tasks whose buffers overlap.
//
// A communicator runs its kernels one after another. So single transfers use a pair communicator
// per sender and receiver, which needs only those two members and blocks no other traffic.
// Collectives and batches use the world's communicator, where a batch is one kernel and cannot
// deadlock with itself.
//
// Both ends of a transfer must choose the same communicator, even if one end is single and the
// other is batched. So each direction has a mode, which selects the communicator. The mode starts
// as kSingle, and is the form of the last transfer in that direction whose two ends had the same
// form. A transfer whose form differs from the mode waits for the peer's call signature, since the
// peer's form decides whether the mode changes.
//
// Creating the world's communicator needs every member. While a member is missing, a small batch
// among the others is announced as single, so that it needs only its own peers.
//
// Any thread may call any method. No method calls CUDA or waits for a peer.
class Router {
 public:
  explicit Router(std::shared_ptr<const Context> context);

  Launcher& world() const { return *world_; }
  std::vector<std::shared_ptr<Launcher>> launchers();

  // The form to announce for `task`, or kUnknown while that depends on whether all members join the
  // world's communicator.
  Form formFor(const Task& task) const;

  // Every task must be passed to tryReserve() or add(), in call order. tryReserve() accepts a task
  // only if the caller can launch it at once, and returns its kernel for
  // Launcher::launchReserved().
  KernelPtr tryReserve(const TaskPtr& task);
  void add(const TaskPtr& task);

  // Routes the waiting tasks whose peers' forms are now known. Drops all if the epoch has ended.
  void advance();

  // Closes every launcher, and drops all later tasks.
  void close();

 private:
  using Modes = std::map<Transfer::Direction, Form>;

  struct Waiting {
    TaskPtr task;
    std::vector<TaskPtr> predecessors;
    Time warnAt;
  };

  std::vector<TaskPtr> predecessorsOf(const Task& task);
  void trackBuffers(const TaskPtr& task);
  bool chooseForms(Task& task, Modes& changes) const;
  void split(const TaskPtr& task, const std::vector<TaskPtr>& predecessors);
  Launcher& launcherFor(const Task& task, size_t index);
  void warnDelayed(Waiting& waiting) const;
  void routeWaiting();

  const std::shared_ptr<const Context> context_;
  const std::shared_ptr<Launcher> world_;

  std::mutex mutex_;  // Guards the fields below. Taken before a Launcher's mutex.
  std::map<Transfer::Direction, std::shared_ptr<Launcher>> pairs_;
  Modes modes_;
  std::list<Waiting> waiting_;
  bool closed_ = false;

  // The tasks that may still use their buffers: those with transfers, and those with only
  // collectives.
  std::vector<TaskPtr> transfers_;
  std::deque<TaskPtr> collectives_;
};

}  // namespace multiworld::nccl
