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

// How a transfer was called, and so which communicator it prefers. See Router.
enum class Form : uint8_t {
  kUnknown,
  kSingle,
  kBatched,
  kFollowing,  // Not the first of its batch in its direction, so it has no preference.
};

// The entries of a task that go to one communicator, as one NCCL group.
struct Kernel {
  Kernel(Task& task, Launcher& launcher, std::vector<TaskPtr> predecessors)
      : task(task), launcher(launcher), predecessors(std::move(predecessors)) {}

  Task& task;
  Launcher& launcher;
  std::vector<TaskPtr> predecessors;  // Earlier tasks that use the same memory, until the launch.
  std::vector<size_t> entries;

  std::atomic<bool> onStream = false;  // Publishes the next three.
  StreamHandle stream = nullptr;
  Event start;  // Only if the task is timed.
  Event end;

  std::atomic<bool> launchReported = false;
};

using KernelPtr = std::shared_ptr<Kernel>;  // Keeps the task alive.

// A submission on its way through the engine.
//
// done() is its result. Success means that every rank involved made a matching call, and saw its
// kernel end before it heard of any failure. Unlike the host's operations, one that has failed may
// touch its buffers until `released`.
class Task : public Operation {
 public:
  Task(std::span<Request> submitted, SubmitOptions how);

  Operation& at(Stage stage) override;
  Transfer* transfer() override;

  // The first entry, such as "all_reduce(float32[8], SUM)".
  std::string describe() const;

  bool hasTransfers() const { return collectiveCount < requests.size(); }

  // Calls `visit(transfer, index)` for the entries that are transfers.
  void forEachTransfer(const auto& visit) const {
    for (size_t index = 0; index < requests.size(); ++index) {
      if (const auto* transfer = std::get_if<Transfer>(&requests[index])) {
        visit(*transfer, index);
      }
    }
  }

  // The form that this rank announces for a transfer.
  Form formOf(size_t entry) const {
    return routing[entry].follows ? Form::kFollowing : form.load();
  }

  // Puts `stream` behind the kernels that have been launched.
  void order(StreamHandle stream) const;

  // The steps of a task's life. Each kernel reports its launch, and then its end, whether or not it
  // ever reached a stream. A repeated report of a launch is ignored.
  void onRouted();
  void onLaunch(Kernel& kernel);
  void onEnd(bool ranWhole);
  void onResult(std::exception_ptr error);

  // Ends a task that was never routed.
  void drop();

  // Sleeps until one of the steps above has made `isOver()` true. Returns whether it is.
  bool await(const auto& isOver, Time until) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, until, isOver);
  }

  std::vector<Request> requests;  // They never change.
  const SubmitOptions options;
  const uint64_t collectiveCount;
  uint64_t position = 0;  // Among the engine's tasks.
  Event ready;            // The inputs are there. Null if the kernel runs on the caller's stream.

  // The form of its transfers. The router may leave it unknown for a while.
  std::atomic<Form> form = Form::kUnknown;

  // For each entry of a task that has transfers.
  struct Routing {
    bool follows = false;
    std::atomic<Form> peer = Form::kUnknown;  // How the other end was called.
    Form chosen = Form::kUnknown;             // Published by `routed`.
  };
  std::vector<Routing> routing;
  std::list<Kernel> kernels;  // Published by `routed`.
  std::atomic<bool> routed = false;

  Operation launched;  // Every kernel is on its stream, or never will be. Comes before the result.
  Operation released;  // Nothing can touch the buffers any more.

  std::atomic<bool> ran = false;        // Every kernel ended here while the epoch was whole.
  std::atomic<bool> committed = false;  // A stream or a peer counts on it, so leaving waits longer.
  std::atomic<bool> monitored = false;  // A thread sleeps in CUDA until its kernels have ended.

 private:
  void notify();

  std::atomic<size_t> unlaunched_ = 0;
  std::atomic<size_t> unended_ = 0;
  std::atomic<bool> spoiled_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
};

// What a gather, scatter or all_to_all is made of. Empty for the collectives that NCCL has itself.
std::vector<Transfer> transfersOf(const collectives::Call& call);

}  // namespace multiworld::nccl
