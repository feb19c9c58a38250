#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/operation.h"
#include "engine/request.h"
#include "nccl/streams.h"

namespace multiworld::nccl {

class Launcher;
class Task;
using TaskPtr = std::shared_ptr<Task>;

// Whether a transfer was called alone or in a batch, which determines the communicator that it
// prefers. See Router.
enum class Form : uint8_t {
  kUnknown,
  kSingle,
  kBatched,
  kFollowing,  // Uses the same communicator as an earlier transfer of its batch and direction.
};

// The requests of a task that go to one communicator, and are launched as one NCCL group.
struct Kernel {
  Kernel(Task& task, Launcher& launcher, std::vector<TaskPtr> predecessors)
      : task(task), launcher(launcher), predecessors(std::move(predecessors)) {}

  Task& task;
  Launcher& launcher;
  std::vector<TaskPtr> predecessors;  // Earlier tasks with conflicting buffers. Cleared at launch.
  std::vector<size_t> requestIndices;

  std::atomic<bool> onStream = false;  // Publishes `stream`, `start` and `end`.
  StreamHandle stream = nullptr;
  Event start;  // Only if the task is timed.
  Event end;

  std::atomic<bool> launchReported = false;
};

using KernelPtr = std::shared_ptr<Kernel>;  // Keeps the task alive.

// One operation submitted to the NCCL engine.
//
// The Operation base holds the result. Success means that every rank involved made a matching call,
// and saw its kernel end before it learned of any failure. Unlike a host operation, a failed task
// may still access its buffers until `released` is done.
class Task : public Operation {
 public:
  Task(std::span<Request> submitted, SubmitOptions submitOptions);

  Operation& at(Stage stage) override;
  Transfer* transfer() override;

  // Describes the first request, for example "all_reduce(float32[8], SUM)".
  std::string describe() const override;

  bool hasTransfers() const { return collectiveCount < requests.size(); }

  // Calls `visit(transfer, index)` for each request that is a transfer.
  void forEachTransfer(const auto& visit) const {
    for (size_t index = 0; index < requests.size(); ++index) {
      if (const auto* transfer = std::get_if<Transfer>(&requests[index])) {
        visit(*transfer, index);
      }
    }
  }

  // The form that this rank announces for a transfer.
  Form formOf(size_t index) const {
    return routing[index].follows ? Form::kFollowing : form.load();
  }

  // Makes `stream` wait for the task's launched kernels.
  void enqueueWait(StreamHandle stream) const;

  // State transitions. Each kernel reports its launch and then its end, even if it never reached a
  // stream. A repeated onLaunch() for a kernel is ignored.
  void onRouted();
  void onLaunch(Kernel& kernel);
  void onEnd(bool completed);
  void onResult(std::exception_ptr error);

  // Ends a task that was never routed.
  void drop();

  // Blocks until a state transition makes `predicate()` true, or until `until`. Returns its value.
  bool await(const auto& predicate, Time until) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, until, predicate);
  }

  std::vector<Request> requests;  // Not modified after construction.
  const SubmitOptions options;
  const uint64_t collectiveCount;
  uint64_t position = 0;  // The task's index in the engine's submission order.
  Event ready;  // Marks the inputs as ready. Null if the kernel runs on the caller's stream.

  // The form of the task's transfers. It stays kUnknown until Router::formFor() can decide.
  std::atomic<Form> form = Form::kUnknown;

  // One for each request, if the task has any transfers.
  struct Routing {
    bool follows = false;
    std::atomic<Form> peer = Form::kUnknown;  // The form that the peer announced.
    Form chosen = Form::kUnknown;             // Published by `routed`.
  };
  std::vector<Routing> routing;
  std::list<Kernel> kernels;  // Published by `routed`.
  std::atomic<bool> routed = false;

  Operation launched;  // Every kernel is on its stream, or never will be. Precedes the result.
  Operation released;  // Nothing can access the buffers any more.

  std::atomic<bool> completedLocally = false;  // Every local kernel ended before the epoch did.
  // A stream or a peer depends on the task, so flush() waits longer for it.
  std::atomic<bool> committed = false;
  std::atomic<bool> monitored = false;  // Engine::monitor() has started a thread for this task.

 private:
  void notify();

  std::atomic<size_t> unlaunched_ = 0;
  std::atomic<size_t> unfinished_ = 0;
  std::atomic<bool> anyKernelFailed_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
};

// The sends and receives that implement a gather, scatter or all_to_all. Empty for the other
// collectives, which use NCCL's own functions.
std::vector<Transfer> transfersOf(const collectives::Call& call);

}  // namespace multiworld::nccl
