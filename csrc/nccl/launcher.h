#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "nccl/connections.h"
#include "nccl/connector.h"

namespace multiworld::nccl {

// Takes kernels, in order, through one communicator, and reports their launches and ends to their
// tasks.
//
// One thread launches at a time. A caller launches its own kernel if that cannot wait for a peer.
// Otherwise the kernel joins a queue, which a temporary thread works through; that thread also
// forms the communicator. So only that thread ever waits for a peer.
//
// Any thread may call any method. Those that call CUDA say so, and need the world's device to be
// current. None throws: whatever goes wrong revokes the epoch.
class Launcher : public std::enable_shared_from_this<Launcher> {
 public:
  Launcher(std::shared_ptr<const Context> context, Members members)
      : context_(std::move(context)), members_(std::move(members)) {}

  // Starts to form the communicator, if nothing has yet.
  void connect();
  Connector& connector() { return connector_; }
  Communicator& communicator() { return communicator_; }

  // If `kernel` can be launched without waiting, reserves the next launch for it and returns true.
  // The caller must then call launchReserved(), which calls CUDA.
  bool tryReserve(const KernelPtr& kernel);
  void launchReserved(const KernelPtr& kernel);

  void enqueue(KernelPtr kernel);

  // Whether the queue waits for NCCL to connect, here or for a kernel's predecessor.
  bool awaitsConnection();
  Time lastProgress();

  // Looks for kernels that have ended. It calls CUDA. It does nothing if another thread is at it,
  // unless told to `insist`.
  void reap(bool insist = false);

  // Asks NCCL for an error.
  void pollError();

  // For the watchdog: acts on errors, departures and the end of the epoch.
  void watch();

  bool isConnecting();
  bool hasQueued();

  // Whether a kernel is on a stream and has not been seen to end, or is about to be put there.
  bool hasKernels();

  // Puts `stream` behind every kernel that has been launched. It calls CUDA.
  void order(StreamHandle stream);

  SideStream& sideStream() { return sideStream_; }

  // The teardown, in order. close() drops the queue, and no kernel may be added afterwards.
  // isDrained() reaps, and tells whether nothing uses the communicator any more. freeStreams()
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
  void requireRelays(const Kernel& kernel) const;
  void dropQueued();

  const std::shared_ptr<const Context> context_;
  const Members members_;
  Communicator communicator_{members_, context_->settings};
  Connector connector_{*context_, members_, communicator_};
  SideStream sideStream_;

  // These belong to the thread that launches.
  Stream stream_;
  Stream captureStream_;  // A stream that joins a capture can take no other work meanwhile.

  std::mutex reaping_;  // Held while events are queried.

  std::mutex mutex_;      // Guards the rest. Neither CUDA nor NCCL is called under it.
  bool started_ = false;  // The communicator is forming, or has formed or failed.
  bool busy_ = false;     // A thread has the right to launch.
  Time lastProgress_;     // When that thread took the right, or last launched.
  std::deque<KernelPtr> queued_;
  KernelPtr launching_;
  std::deque<KernelPtr> inFlight_;
  Connections connections_;
  std::optional<std::string> ncclError_;
  Time blameAt_ = kNever;
  Time abandonAt_ = kNever;
};

}  // namespace multiworld::nccl
