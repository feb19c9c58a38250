#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "torch/staging.h"
#include "torch/storage_guard.h"
#include "world/epoch.h"

namespace multiworld {

// One operation of the host engine, with the tensors that it uses. Any thread may use it.
//
// Releasing a tensor may need the GIL, and unpacking one takes time, so neither is ever left to the
// thread that finishes the operation: they fall to the user's thread or the callback pool.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // `beforeWaiting` is for an operation that starts later, and makes it start now.
  Job(std::shared_ptr<Epoch> epoch, std::shared_ptr<Operation> operation, Staging staging,
      std::function<void()> beforeWaiting = {});

  const Epoch& epoch() const { return *epoch_; }
  Operation& operation() const { return *operation_; }
  const Staging& staging() const { return staging_; }
  bool needsUnpacking() const { return staging_.needsUnpacking(); }
  std::optional<int> stagedFrom() const { return staging_.stagedFrom(); }

  // For a message that has not been posted. sendFromCopy() frees its tensor for a receive.
  void sendFromCopy();
  void post(Duration timeout) const;

  // Starts a message that waits for the end of its batch, since somebody is about to wait for it.
  void startNow() const {
    if (beforeWaiting_) beforeWaiting_();
  }

  // Both return whether the operation is done.
  bool poll() const { return hostOnceStarted().poll(*operation_); }
  bool wait(Time until) const { return hostOnceStarted().wait(*operation_, until); }

  // Withdraws a receive that no message has matched yet. False for anything else.
  bool cancel() const;

  // Once the operation is done: completes the outputs, and returns the error, if any.
  std::exception_ptr conclude();
  bool isConcluded() const { return concluded_; }

  // Whether it has yet to write some of its outputs.
  bool isWriting() const {
    return !operation_->done() || (needsUnpacking() && !operation_->error() && !concluded_);
  }

  // For a collective that is held: starts it once `earlier` ones have written its inputs.
  void startAfter(std::vector<std::shared_ptr<Job>> earlier);

  // Keeps this job alive until it is done, then concludes it and calls `then` on the callback pool.
  void follow(std::function<void()> then = {});

  // For whoever drops the job: it still runs to its end.
  void abandon();

 private:
  host::Engine& host() const;
  host::Engine& hostOnceStarted() const;
  void completeOutputs();
  void repack();
  void postWhenDone(CallbackExecutor::Strand strand, CallbackExecutor::Task task) const;

  const std::shared_ptr<Epoch> epoch_;
  const std::shared_ptr<Operation> operation_;
  Staging staging_;  // It does not change once the operation has started.
  const std::function<void()> beforeWaiting_;
  std::atomic<bool> followed_ = false;

  std::mutex mutex_;  // Held while the caller's tensors are copied. Guards the rest.
  StorageGuard guard_;
  std::exception_ptr outputError_;  // Published by concluded_.
  std::atomic<bool> concluded_ = false;
};

}  // namespace multiworld
