#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "nccl/auditor.h"
#include "nccl/launcher.h"
#include "nccl/polling.h"

namespace multiworld::nccl {

class Poller;

// Moves one epoch's device memory, over a communicator and a stream of its own.
//
// A caller launches its task if NCCL is free, and a waiter drives the engine; the Poller does the
// rest. The two things that can block, connecting and aborting, each get a thread that nobody
// joins. Any thread may call any method, but except for onFate(), onExit() and flush() its current
// device must be this engine's.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // Starts to connect. Throws std::runtime_error if NCCL or CUDA cannot be used.
  static std::shared_ptr<Engine> create(std::shared_ptr<control::Session> session,
                                        std::shared_ptr<host::Engine> host, int device);

  Streams& streams() const { return *streams_; }

  // Done once connecting is over. If that failed, the epoch has ended or a member has left.
  const Operation& connected() const { return connected_; }

  // Runs `entries` after what is now on `stream`. Never waits. Throws std::invalid_argument.
  TaskPtr submit(std::vector<Entry> entries, StreamHandle stream, Duration timeout);

  // These return whether `task` has been launched, and whether `operation` is done.
  bool awaitLaunch(const Task& task, Time until);
  bool wait(const Operation& operation, Time until);
  bool poll(const Operation& operation);

  std::vector<TaskPtr> open() { return auditor_.open(); }

  // If the epoch has ended, puts `stream` behind its dying kernels, which may still write to their
  // buffers. It does not wait for the teardown.
  void fence(StreamHandle stream);

  // Gives open tasks the chance to finish. The patience counts from `since`.
  void flush(Time since);

  // Starts the teardown if the epoch has ended. Takes none of the engine's locks.
  void onFate();

  // Tears down if tasks are open, even in a whole epoch: CUDA's unloading could wait for their
  // kernels for ever. The exit status has yet to tell whether this member leaves or dies.
  void onExit();
  bool isTearingDown() const { return tearingDown_; }

  // For the Poller: checks NCCL's error and the deadlines, and returns when to come again.
  Duration serve();

 private:
  Engine(std::shared_ptr<control::Session> session, std::shared_ptr<host::Engine> host, int device);

  void advance(bool insist = false);
  void warnIfUnconnected();
  void connectHere();
  void tearDown();
  void tearDownHere();

  const std::shared_ptr<control::Session> session_;
  const std::shared_ptr<host::Engine> host_;
  Poller& poller_;
  Communicator communicator_;
  const std::shared_ptr<Streams> streams_;
  Launcher launcher_;
  Auditor auditor_;
  Operation connected_;
  std::mutex submitting_;   // Gives the launcher and the auditor the same order.
  uint64_t submitted_ = 0;  // Guarded by submitting_.
  std::atomic<bool> tearingDown_ = false;
  std::optional<Time> warnAt_;  // The poller's.
};

}  // namespace multiworld::nccl
