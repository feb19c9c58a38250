#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "nccl/router.h"
#include "nccl/verifier.h"

namespace multiworld::nccl {

class Watchdog;

// Moves one epoch's device memory, over communicators and streams of its own.
//
// The Router gives a task to Launchers, which put its kernels on streams, and the Verifier gives it
// its result. A thread that waits for a task drives these itself, and the Watchdog does the rest.
// Any thread may call any method. Its current device must be this engine's, except where noted.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // Throws std::runtime_error if NCCL or CUDA cannot be used.
  static std::shared_ptr<Engine> create(Context context);

  int device() const { return context_->device; }

  // Starts to form the world's communicator, which a task would otherwise do.
  void connect() { router_.world().connect(); }

  // After connect(): revokes the epoch unless that is over within `timeout`, and returns an
  // operation that is done by then.
  const Operation& connectWithin(Duration timeout);

  // Never waits for a peer. Throws std::invalid_argument.
  TaskPtr submit(Submission request);

  // Waits for the launch of `task`. Returns true once it has come, or at once if it has to wait for
  // a connection, and so for a peer's call.
  static bool awaitPromptLaunch(Task& task, Time until);

  // Returns whether `task` has been launched. It needs no current device.
  bool awaitLaunch(const TaskPtr& task, Time until);

  // These return whether `task` has its result.
  bool wait(const TaskPtr& task, Time until);
  bool poll(const Task& task);

  // A callback waits for the result of `task`, so the background should find it soon.
  void expedite(Task& task);

  std::vector<TaskPtr> open() { return verifier_.open(); }

  // If the epoch has ended, puts `stream` behind its dying kernels, which may still write to their
  // buffers. It does not wait for the teardown.
  void fence(StreamHandle stream);

  // The methods below need no current device.

  // Gives open tasks the chance to finish. The timeouts count from `since`.
  void flush(Time since);

  // Starts the teardown if the epoch has ended. Takes none of the engine's locks.
  void onStatusChange();

  // Tears down if tasks are open or a communicator is forming, even in a whole epoch: CUDA is about
  // to be unloaded. The exit status has yet to tell whether this member leaves or dies.
  void onExit(Time since);
  bool isTearingDown() const { return tearingDown_; }

  bool isIdle() const { return verifier_.isIdle(); }

  // Whether the end of the epoch has failed a task that the program may be counting on.
  bool hasLostResults();

  bool hasKernels();

  // For the Watchdog's two threads. watch() never calls CUDA, and is for one thread only.
  void watch();
  void pollDevice();

 private:
  explicit Engine(Context context);

  void advanceOnHost();
  void monitor(const TaskPtr& task);
  void tearDown();
  void tearDownHere();

  const std::shared_ptr<const Context> context_;
  Watchdog& watchdog_;
  Router router_{context_};
  Verifier verifier_{*context_};
  std::mutex submitting_;   // Gives the router and the verifier the same order.
  uint64_t submitted_ = 0;  // Guarded by submitting_.
  std::atomic<bool> tearingDown_ = false;
  Time nextCompatibilityCheck_;  // Belongs to watch().
};

}  // namespace multiworld::nccl
