#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "nccl/launcher.h"

namespace multiworld::nccl {

// Gives each entry of a task a communicator, and keeps tasks that share memory in order.
//
// A communicator runs its kernels one after another. So single transfers get one for each sender
// and receiver: they need only those two, and hold up nothing else. Collectives and batches use the
// world's, where a batch is one kernel and cannot deadlock with itself.
//
// The two ends of a transfer must choose alike, although one may be single and the other batched.
// So each direction has a mode: the form of its last transfer on which both ends agreed, at first
// kSingle. A transfer goes where its direction's mode says. One whose own form differs from the
// mode first waits to hear the other end's, since that decides whether the mode changes.
//
// The world's communicator needs every member. While one stays away, a small batch among the others
// announces itself as single, and so needs only its own ends.
//
// Any thread may call any method. None calls CUDA, or waits for a peer.
class Router {
 public:
  explicit Router(std::shared_ptr<const Context> context);

  Launcher& world() const { return *world_; }
  std::vector<std::shared_ptr<Launcher>> launchers();

  // The form for `task` to announce, or kUnknown if that depends on who else comes.
  Form formFor(const Task& task) const;

  // Tasks must come in the order of their calls, through one of these two. The first takes a task
  // only if the caller can launch it at once, and returns its kernel for Launcher::launchReserved.
  KernelPtr tryReserve(const TaskPtr& task);
  void add(const TaskPtr& task);

  // Routes the tasks whose other ends have been heard from, or drops them if the epoch has ended.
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
  void remember(const TaskPtr& task);
  bool choose(Task& task, Modes& changes) const;
  void split(const TaskPtr& task, const std::vector<TaskPtr>& predecessors);
  Launcher& launcherFor(const Task& task, size_t entry);
  void warnOfWait(Waiting& waiting) const;
  void routeWaiting();

  const std::shared_ptr<const Context> context_;
  const std::shared_ptr<Launcher> world_;

  std::mutex mutex_;  // Guards the rest. It is taken before a launcher's.
  std::map<Transfer::Direction, std::shared_ptr<Launcher>> pairs_;
  Modes modes_;
  std::list<Waiting> waiting_;
  bool closed_ = false;

  // The tasks that may still use their memory: those with transfers, and the others.
  std::vector<TaskPtr> transfers_;
  std::deque<TaskPtr> collectives_;
};

}  // namespace multiworld::nccl
