#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "engine/engine.h"
#include "nccl/router.h"
#include "nccl/verifier.h"

namespace multiworld::nccl {

class Watchdog;

// The DeviceEngine that uses NCCL. Each epoch has its own engine, communicators and streams.
//
// Each operation is a Task. The Router assigns the task's requests to communicators, each
// communicator's Launcher puts their kernels on a stream, and the Verifier decides the result. A
// thread that waits for a task drives these steps itself. Otherwise the Watchdog drives them.
class Engine final : public DeviceEngine, public std::enable_shared_from_this<Engine> {
 public:
  // Throws std::runtime_error if NCCL or CUDA cannot be used.
  static std::shared_ptr<Engine> create(Context context);

  OperationPtr submit(std::span<Request> requests, SubmitOptions options) override;
  bool wait(const OperationPtr& operation, Time until) override;
  bool poll(const Operation& operation) override;
  void expedite(Operation& operation) override;
  std::vector<OperationPtr> pending() override;
  void flush(Time since) override;
  void onStatusChange() override;

  int device() const override { return context_->device; }
  const Operation& connect(Duration timeout) override;
  bool awaitLaunch(const OperationPtr& operation, Time until) override;
  bool awaitPromptLaunch(Operation& operation, Time until) override;
  bool runsOnCallersStream(const Operation& operation) const override;
  void fence(const Operation& operation, StreamHandle stream) override;
  Stream streamForFuture(const Operation& operation, StreamHandle current) override;
  void fenceAborted(StreamHandle stream) override;
  float elapsedMilliseconds(const Operation& operation) const override;
  bool hasLostResults() override;

  // The remaining methods are for the Watchdog, and need no current device.

  // Aborts pending tasks and unfinished bootstraps at process exit, before CUDA is unloaded. Does
  // not revoke the epoch, since the exit status decides whether this member left or died.
  void onExit(Time since);

  bool isTearingDown() const { return tearingDown_; }
  bool isIdle() const { return verifier_.isIdle(); }
  bool hasKernels();

  // Each of the Watchdog's two threads calls one of these periodically. watch() never calls CUDA.
  void watch();
  void pollDevice();

 private:
  explicit Engine(Context context);

  void advanceOnHost();
  bool driveLaunch(const TaskPtr& task, Time until);
  void monitor(const TaskPtr& task);
  void tearDown();
  void runTeardown();

  const std::shared_ptr<const Context> context_;
  Watchdog& watchdog_;
  Router router_{context_};
  Verifier verifier_{*context_};
  std::mutex submitMutex_;  // Makes the router and the verifier see tasks in the same order.
  uint64_t submitted_ = 0;  // Guarded by submitMutex_.
  std::atomic<bool> tearingDown_ = false;
};

}  // namespace multiworld::nccl
