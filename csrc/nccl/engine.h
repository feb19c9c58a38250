#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "engine/engine.h"
#include "nccl/router.h"
#include "nccl/verifier.h"

namespace multiworld::nccl {

class Watchdog;

// The DeviceEngine over NCCL. Each epoch has its own communicators and streams.
//
// An operation is a Task. The Router gives it to Launchers, which put its kernels on streams, and
// the Verifier decides its result. A thread that waits for a task drives these itself. Otherwise
// the Watchdog does.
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

  // The rest is for the Watchdog, and needs no current device.

  // CUDA is about to be unloaded, so this aborts pending tasks and communicators that are forming.
  // The epoch stays intact, since the exit status will decide whether this member left or died.
  void onExit(Time since);

  bool isTearingDown() const { return tearingDown_; }
  bool isIdle() const { return verifier_.isIdle(); }
  bool hasKernels();

  // One for each of the Watchdog's two threads. watch() never calls CUDA.
  void watch();
  void pollDevice();

 private:
  explicit Engine(Context context);

  void advanceOnHost();
  bool driveLaunch(const TaskPtr& task, Time until);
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
