#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/operation.h"
#include "engine/request.h"

namespace multiworld {

// Runs one epoch's operations on one kind of memory. Any thread may call any method.
//
// An engine reports a failure by revoking the epoch. When the epoch ends, for whatever reason, the
// engine fails every pending and later operation with the epoch's error.
class Engine {
 public:
  virtual ~Engine() = default;

  // Starts `requests`, which it may move from, as one operation. Only a DeviceEngine takes more
  // than one. The buffers must stay valid until Stage::kReleased. Never waits for a peer. Throws
  // std::invalid_argument or TypeError, having started nothing.
  virtual OperationPtr submit(std::span<Request> requests, SubmitOptions options) = 0;

  // Starts an operation that was submitted as `held`.
  virtual void resume(const OperationPtr& /*operation*/) {}

  // Cancels a receive that no message has matched yet. Returns false for any other operation.
  virtual bool cancel(Operation& /*operation*/) { return false; }

  // Returns whether the operation is done by `until`. The waiting thread may do the engine's work.
  virtual bool wait(const OperationPtr& operation, Time until) = 0;

  // Returns whether the operation is done, without blocking.
  virtual bool poll(const Operation& operation) = 0;

  // A callback needs the result and no thread will wait for it, so a background thread should
  // attend to the operation now.
  virtual void expedite(Operation& operation) = 0;

  // The operations that are not done, oldest first.
  virtual std::vector<OperationPtr> pending() = 0;

  // Lets pending operations finish before this member leaves. The timeouts count from `since`, so
  // that a process with many worlds waits them out only once.
  virtual void flush(Time since) = 0;

  // The epoch has ended, or a member has left it. Any thread may call this, usually under the
  // control loop's lock, and even from inside this engine's own call of Session::revoke(). So it
  // must not block, call the session or take the engine's lock.
  virtual void onStatusChange() = 0;
};

// An engine for GPU memory, whose operations are kernels on streams.
//
// The calling thread's current device must be device(), except in awaitLaunch(), hasLostResults(),
// pending(), flush() and onStatusChange().
class DeviceEngine : public Engine {
 public:
  virtual int device() const = 0;

  // Starts to connect to all members, which the first operation would otherwise do. Returns an
  // operation that is done when that has ended. Revokes the epoch if it takes over `timeout`.
  virtual const Operation& connect(Duration timeout) = 0;

  // Returns whether the operation has been launched by `until`. The program now relies on the
  // operation, so flush() will wait for it, and hasLostResults() will report its failure.
  virtual bool awaitLaunch(const OperationPtr& operation, Time until) = 0;

  // Like awaitLaunch(), but also returns true if the launch has to wait for a peer's call.
  virtual bool awaitPromptLaunch(Operation& operation, Time until) = 0;

  // Whether a synchronous operation runs on the caller's stream, which then needs no fence.
  virtual bool runsOnCallersStream(const Operation& operation) const = 0;

  // Makes `stream` wait for the kernels of a launched operation. Throws std::invalid_argument if a
  // CUDA graph that is being captured cannot wait for them.
  virtual void fence(const Operation& operation, StreamHandle stream) = 0;

  // The stream on which a future should wait for a launched operation. It may be `current`. The
  // kernel's own stream would deadlock if a later operation on it were waiting for the future.
  virtual std::shared_ptr<void> streamForFuture(const Operation& operation,
                                                StreamHandle current) = 0;

  // If the epoch has ended, makes `stream` wait for all its aborted kernels, which may still write
  // to their buffers.
  virtual void fenceAborted(StreamHandle stream) = 0;

  // The device time of a timed operation. Throws std::runtime_error until its kernels have ended.
  virtual float elapsedMilliseconds(const Operation& operation) const = 0;

  // Whether the end of the epoch has failed an operation that the program may be counting on.
  virtual bool hasLostResults() = 0;
};

}  // namespace multiworld
