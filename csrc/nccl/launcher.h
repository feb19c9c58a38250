#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "nccl/connections.h"
#include "nccl/connector.h"

namespace multiworld::nccl {

// Launches kernels on one communicator, in order, and reports each kernel's launch and end to its
// task.
//
// One thread launches at a time. The submitting thread launches its own kernel if the launch is not
// expected to block on a peer. Otherwise the kernel is queued for a temporary worker thread, which
// also bootstraps the communicator. So only the worker waits for peers.
//
// Any thread may call any method. Methods that call CUDA say so, and need the world's device to be
// current. Failures revoke the epoch instead of throwing.
class Launcher : public std::enable_shared_from_this<Launcher> {
 public:
  Launcher(std::shared_ptr<const Context> context, Members members)
      : context_(std::move(context)), members_(std::move(members)) {}

  // Starts the communicator's bootstrap, unless it has already started.
  void connect();
  Connector& connector() { return connector_; }
  Communicator& communicator() { return communicator_; }

  // If `kernel` can be launched without waiting, reserves the next launch for it and returns true.
  // The caller must then call launchReserved(), which calls CUDA.
  bool tryReserve(const KernelPtr& kernel);
  void launchReserved(const KernelPtr& kernel);

  void enqueue(KernelPtr kernel);

  // Whether queued kernels are waiting for NCCL to connect, on this communicator or on that of a
  // predecessor.
  bool awaitsConnection();
  Time lastProgress();

  // Reports the kernels that have ended to their tasks. Calls CUDA. If another thread is already
  // reaping, returns at once unless `blocking` is true.
  void reap(bool blocking = false);

  // Checks the communicator for an async error.
  void pollError();

  // Handles NCCL errors, members that have left and the end of the epoch. Never calls CUDA.
  void watch();

  bool isConnecting();
  bool hasQueued();

  // Whether a kernel is being launched, or is on a stream and has not been reaped.
  bool hasKernels();

  // Makes `stream` wait for every launched kernel. Calls CUDA, and does throw on a CUDA error.
  void enqueueWait(StreamHandle stream);

  SideStream& sideStream() { return sideStream_; }

  // The teardown steps, in order. close() drops the queue, and no kernel may be added afterwards.
  // isDrained() reaps, and returns whether the communicator is no longer in use. freeStreams()
  // calls CUDA.
  void close();
  bool isDrained();
  void freeStreams();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void startWorker(Lock& lock);
  void work();
  KernelPtr awaitNext();
  bool isLaunchable(const Kernel& kernel) const;
  bool launch(const KernelPtr& kernel, bool mayConnect);
  void putOnStream(Kernel& kernel);
  StreamHandle streamFor(const Task& task);
  void onNcclError(std::string error);
  void requireRelaysPresent(const Kernel& kernel) const;
  void dropQueued();

  const std::shared_ptr<const Context> context_;
  const Members members_;
  Communicator communicator_{members_, context_->settings};
  Connector connector_{*context_, members_, communicator_};
  SideStream sideStream_;

  // Only the launching thread uses these two streams.
  Stream stream_;
  Stream captureStream_;  // Separate, since a capturing stream can take no other work.

  std::mutex reapMutex_;  // Held while events are queried.

  std::mutex mutex_;      // Guards the fields below. Never held across a CUDA or NCCL call.
  bool started_ = false;  // The bootstrap has started, and may have ended.
  bool busy_ = false;     // Some thread is the launching thread.
  Time lastProgress_;     // When that thread started, or last launched a kernel.
  std::deque<KernelPtr> queued_;
  KernelPtr launching_;
  std::deque<KernelPtr> inFlight_;
  Connections connections_;
  std::optional<std::string> ncclError_;
  Time reportErrorAt_ = kNever;
  Time abandonAt_ = kNever;
};

}  // namespace multiworld::nccl
