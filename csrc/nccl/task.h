#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/operation.h"
#include "collectives/call.h"
#include "nccl/streams.h"

namespace multiworld::nccl {

class Launcher;
class Task;
using TaskPtr = std::shared_ptr<Task>;

// The factor of a PREMUL_SUM: one element of the call's dtype.
struct Factor {
  void* onDevice = nullptr;  // If null, `value` holds the element.
  std::array<std::byte, 8> value{};
};

struct Collective {
  collectives::Call call;

  // For all_gather and reduce_scatter: the blocks are equal and lie end to end. It must not depend
  // on the caller's addresses, because every rank must pick the same NCCL call.
  bool flat = false;

  std::optional<Factor> factor{};
};

struct Transfer {
  // The peer, and whether the data goes to it.
  using Direction = std::pair<int, bool>;
  Direction direction() const { return {peer, outgoing}; }

  bool outgoing = false;
  int peer = 0;
  int tag = 0;
  DType dtype = DType::kOpaque;
  Bytes buffer;
};

using Entry = std::variant<Collective, Transfer>;

// How a transfer was called, and so which communicator it prefers. See Router.
enum class Form : uint8_t {
  kUnknown,
  kSingle,
  kBatched,
  kFollowing,  // Not the first of its batch in its direction, so it has no preference.
};

// Moves data between the caller's tensors and an entry's buffers, where the two are not the same
// memory. The engine calls it on any thread, around the entry's kernel and on that kernel's stream.
class Copier {
 public:
  virtual ~Copier() = default;
  virtual void copyIn(size_t entry, StreamHandle stream) = 0;
  virtual void copyOut(size_t entry, StreamHandle stream) = 0;
};

// What a caller asks of the engine in one call.
struct Submission {
  std::vector<Entry> entries;
  std::vector<Extent> extents{};  // The caller's tensors.
  Copier* copier = nullptr;       // Must stay valid for as long as the buffers.
  StreamHandle stream = nullptr;  // The entries run after what is now on it.
  Duration timeout = kForever;
  Form form = Form::kSingle;
  bool synchronous = false;  // `stream` is about to wait for the entries, so they may run on it.
  bool captured = false;     // `stream` is being captured into a CUDA graph.
  bool timed = false;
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
  explicit Task(Submission made);

  // The first entry, such as "all_reduce(float32[8], SUM)".
  std::string describe() const;

  bool hasTransfers() const { return collectiveCount < request.entries.size(); }

  // Calls `visit(transfer, index)` for the entries that are transfers.
  void forEachTransfer(const auto& visit) const {
    for (size_t index = 0; index < request.entries.size(); ++index) {
      if (const auto* transfer = std::get_if<Transfer>(&request.entries[index])) {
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

  const Submission request;
  const uint64_t collectiveCount;
  uint64_t position = 0;  // Among the engine's tasks.
  uint64_t number = 0;    // The session's, for the last collective among the entries; else 0.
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

std::string describeTransfer(bool outgoing, int peer, int tag, DType dtype, size_t bytes);

}  // namespace multiworld::nccl
