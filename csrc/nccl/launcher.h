#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "control/session.h"
#include "nccl/communicator.h"

namespace multiworld::nccl {

// Takes one epoch's tasks, in order, through NCCL and the stream. It finishes their `launched` and
// `released`, and sets `ran`. It never waits for a peer: while NCCL connects, tasks queue here.
//
// Any thread whose current device is the world's may call any method. None throws; whatever goes
// wrong revokes the epoch.
class Launcher {
 public:
  Launcher(control::Session& session, Communicator& communicator, Streams& streams)
      : session_(session), communicator_(communicator), streams_(streams) {}

  void add(TaskPtr task);

  // The communicator has formed, or never will. In that case the first task revokes the epoch.
  void start(std::optional<Failure> failure);

  // Launches what can be launched. With `reap` it also looks for kernels that have ended, and for
  // NCCL's errors. It does nothing if another thread is at it, unless told to `insist`.
  void advance(bool reap, bool insist = false);

  // The communicator has been aborted and the stream has drained.
  void releaseAll();

  // Whether a launch is about to land, so that it pays to look again very soon.
  bool isLanding() const { return Clock::now() < landingBy_.load(); }

 private:
  TaskPtr takeQueued();
  bool hasQueued();
  void launchQueued();
  void land(Communicator::State state);
  void reapEnded();
  void blameNccl();
  void dropQueued();

  control::Session& session_;
  Communicator& communicator_;
  Streams& streams_;
  std::atomic<Time> landingBy_;

  std::mutex queueMutex_;  // Guards queued_. A caller must not wait for CUDA to add a task.
  std::deque<TaskPtr> queued_;

  std::mutex mutex_;  // Guards the rest.
  bool started_ = false;
  std::optional<Failure> stillborn_;
  TaskPtr launching_;
  std::deque<TaskPtr> flying_;
  TaskPtr inDoubt_;  // Its launch was cut short, so its end event may lie before its kernel.
  Time blameAt_ = kNever;
};

}  // namespace multiworld::nccl
