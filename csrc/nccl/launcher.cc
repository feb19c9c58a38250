#include "nccl/launcher.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "nccl/polling.h"

namespace multiworld::nccl {
namespace {

using Need = Connections::Need;

bool arePredecessorsLaunched(const Kernel& kernel) {
  return std::ranges::all_of(kernel.predecessors,
                             [](const TaskPtr& earlier) { return earlier->launched.done(); });
}

}  // namespace

void Launcher::connect() {
  Lock lock(mutex_);
  if (!started_ && !communicator_.isClosed()) startWorker(lock);
}

bool Launcher::tryReserve(const KernelPtr& kernel) {
  const Lock lock(mutex_);
  if (busy_ || !queued_.empty() || !connector_.hasSucceeded() || communicator_.isClosed() ||
      !isLaunchable(*kernel) || connections_.needOf(*kernel) != Need::kNone) {
    return false;
  }
  busy_ = true;
  launching_ = kernel;
  lastProgress_ = Clock::now();
  return true;
}

void Launcher::launchReserved(const KernelPtr& kernel) {
  const bool othersHaveQueued = launch(kernel, false);
  Lock lock(mutex_);
  if (othersHaveQueued) return startWorker(lock);
  const bool isFull = inFlight_.size() >= kMaxInFlight;
  lock.unlock();
  if (isFull) reap();  // A burst of calls can reach the limit between two watchdog polls.
}

void Launcher::enqueue(KernelPtr kernel) {
  Lock lock(mutex_);
  queued_.push_back(std::move(kernel));
  if (!busy_) startWorker(lock);
}

void Launcher::startWorker(Lock& lock) {
  started_ = busy_ = true;
  lastProgress_ = Clock::now();
  lock.unlock();
  try {
    startThread("mw-nccl-launch", [self = shared_from_this()] { self->work(); });
  } catch (const std::system_error& error) {
    context_->fail(error.what());
    lock.lock();
    busy_ = false;
  }
}

void Launcher::work() {
  try {
    connector_.run();
    if (connector_.hasSucceeded()) Cuda::get().initThread(context_->device);
    for (;;) {
      const KernelPtr kernel = awaitNext();
      if (!kernel || !launch(kernel, true)) return;
    }
  } catch (const std::exception& error) {
    context_->fail(error.what());
  }
  const Lock lock(mutex_);
  busy_ = false;
}

// Pops the first queued kernel once it can be launched. If the queue is empty or nothing can be
// launched any more, clears busy_ and returns null. watch() then fails any queued kernels.
KernelPtr Launcher::awaitNext() {
  for (;;) {
    Lock lock(mutex_);
    if (queued_.empty() || context_->hasEnded() || !connector_.hasSucceeded()) {
      busy_ = false;
      return nullptr;
    }
    const KernelPtr first = queued_.front();
    if (isLaunchable(*first)) {
      queued_.pop_front();
      return launching_ = first;
    }
    const Event oldest = inFlight_.size() >= kMaxInFlight ? inFlight_.front()->end : nullptr;
    const std::vector<TaskPtr> predecessors = first->predecessors;
    lock.unlock();

    for (const TaskPtr& earlier : predecessors) {
      earlier->await([&earlier] { return earlier->launched.done(); }, kNever);
    }
    synchronizeEvent(oldest);
    reap(true);
  }
}

bool Launcher::isLaunchable(const Kernel& kernel) const {
  return (kernel.task.options.captured || inFlight_.size() < kMaxInFlight) &&
         arePredecessorsLaunched(kernel);
}

// Returns whether more kernels are queued, in which case busy_ stays set and the caller must see to
// their launch.
bool Launcher::launch(const KernelPtr& kernel, bool mayConnect) {
  try {
    if (!context_->hasEnded()) putOnStream(*kernel);
  } catch (const Fault& fault) {
    context_->session->revoke(fault.failure);
  } catch (const std::exception& error) {
    context_->fail(error.what());
  }
  kernel->predecessors.clear();

  Task& task = kernel->task;
  const bool runs = kernel->onStream && !task.options.captured;
  Lock lock(mutex_);
  if (runs) inFlight_.push_back(kernel);
  if (mayConnect) connections_.add(*kernel);
  launching_ = nullptr;
  lastProgress_ = Clock::now();
  const bool keepsLaunching = busy_ = !queued_.empty();
  lock.unlock();

  task.onLaunch(*kernel);
  if (!runs) task.onEnd(kernel->onStream && !context_->hasEnded());
  return keepsLaunching;
}

void Launcher::putOnStream(Kernel& kernel) {
  const Task& task = kernel.task;
  const SubmitOptions& options = task.options;
  requireRelaysPresent(kernel);
  StreamHandle stream = streamFor(task);
  streamWaitEvent(stream, task.ready);
  if (!options.captured) {
    enqueueWait(stream);
    for (const TaskPtr& earlier : kernel.predecessors) earlier->enqueueWait(stream);
  }
  if (options.timed) kernel.start = recordEvent(context_->device, stream, true);

  // From here on the stream uses the buffers, so the end event must be recorded even after an
  // error.
  try {
    const auto copy = [&](auto step) {
      if (options.copier == nullptr) return;
      for (const size_t index : kernel.requestIndices) (options.copier->*step)(index, stream);
    };
    copy(&Copier::copyIn);
    if (std::optional<std::string> error = communicator_.launch(kernel, stream)) {
      // The caller must not proceed as if the kernel had been launched, so block until the error
      // has ended the epoch.
      onNcclError(std::move(*error));
      pollUntil(kNever, [this] {
        watch();
        return context_->hasEnded() || communicator_.isClosed();
      });
    }
    if (!context_->hasEnded()) copy(&Copier::copyOut);
  } catch (const std::exception& error) {
    context_->fail(error.what());
  }
  kernel.stream = stream;
  kernel.end = recordEvent(context_->device, stream, options.timed);
  kernel.onStream = true;
}

StreamHandle Launcher::streamFor(const Task& task) {
  if (!task.ready) return task.options.stream;
  Stream& own = task.options.captured ? captureStream_ : stream_;
  if (!own) own = createStream(context_->settings.highPriority);
  return own.get();
}

// Each kernel waits for the previous one, so waiting for the last covers them all.
void Launcher::enqueueWait(StreamHandle stream) {
  Lock lock(mutex_);
  const KernelPtr last = inFlight_.empty() ? nullptr : inFlight_.back();
  lock.unlock();
  if (last && last->stream != stream) streamWaitEvent(stream, last->end);
}

bool Launcher::awaitsConnection() {
  const Lock lock(mutex_);
  const auto connects = [this](const KernelPtr& kernel) {
    return connections_.needOf(*kernel) == Need::kLikely;
  };
  return !connector_.hasSucceeded() || (launching_ && connects(launching_)) ||
         (!queued_.empty() && !arePredecessorsLaunched(*queued_.front())) ||
         std::ranges::any_of(queued_, connects);
}

Time Launcher::lastProgress() {
  const Lock lock(mutex_);
  return lastProgress_;
}

// An aborted kernel's event completes like any other. But an abort begins only after the epoch has
// ended or the communicator has been closed. If neither has happened by the time the event is seen
// complete, the kernel ran to completion.
void Launcher::reap(bool blocking) {
  const auto reaping = blocking ? Lock(reapMutex_) : Lock(reapMutex_, std::try_to_lock);
  if (!reaping) return;
  Lock lock(mutex_);
  const std::vector<KernelPtr> kernels(inFlight_.begin(), inFlight_.end());
  lock.unlock();
  if (kernels.empty()) return;

  auto running = kernels.end();  // After a CUDA error, all kernels count as ended.
  try {
    // Kernels end in order, so a binary search finds the first that is still running.
    const auto hasEnded = [](const KernelPtr& kernel) { return isEventComplete(kernel->end); };
    if (!hasEnded(kernels.back())) {
      running = std::partition_point(kernels.begin(), kernels.end() - 1, hasEnded);
    }
  } catch (const std::runtime_error& error) {
    context_->fail(error.what());
  }
  const bool completed = !context_->hasEnded() && !communicator_.isClosed();
  lock.lock();
  inFlight_.erase(inFlight_.begin(), inFlight_.begin() + (running - kernels.begin()));
  lock.unlock();
  for (const KernelPtr& kernel : std::span(kernels.begin(), running)) {
    kernel->task.onLaunch(*kernel);  // The launching thread may not have reported it yet.
    kernel->task.onEnd(completed);
  }
}

void Launcher::pollError() {
  if (!connector_.hasSucceeded()) return;
  if (std::optional<std::string> error = communicator_.pollError()) onNcclError(std::move(*error));
}

void Launcher::onNcclError(std::string error) {
  const Lock lock(mutex_);
  if (ncclError_) return;
  ncclError_ = std::move(error);
  reportErrorAt_ = deadlineIn(kErrorReportDelay);
}

// A member that leaves stops its NCCL proxy thread, so a transfer relayed through it would hang.
void Launcher::requireRelaysPresent(const Kernel& kernel) const {
  if (members_.isPair || !kernel.task.hasTransfers()) return;
  for (const int departed : context_->session->status().departed()) {
    for (const size_t index : kernel.requestIndices) {
      const auto* transfer = std::get_if<Transfer>(&kernel.task.requests[index]);
      if (transfer == nullptr || !connector_.mayRelayThrough(departed, transfer->peer)) continue;
      throw Fault(
          {Cause::kLeft,
           {departed},
           concat("rank ", departed, " left, and NCCL may pass batched transfers between ranks ",
                  context_->rank(), " and ", transfer->peer, " through its process")});
    }
  }
}

void Launcher::watch() {
  Lock lock(mutex_);
  const Time now = Clock::now();
  if (context_->hasEnded()) {
    abandonAt_ = std::min(abandonAt_, now + kAbortTimeout);
    const KernelPtr hung = now >= abandonAt_ ? launching_ : nullptr;
    lock.unlock();
    if (hung) hung->task.onLaunch(*hung);
    return dropQueued();
  }
  try {
    if (now >= reportErrorAt_) {
      const int rank = context_->rank();
      throw Fault({Cause::kNccl,
                   {rank},
                   concat("NCCL failed on rank ", rank, ": ", ncclError_.value_or(""))});
    }
    if (!queued_.empty() && connector_.outcome().done() && connector_.outcome().error()) {
      std::rethrow_exception(connector_.outcome().error());
    }
    if (launching_) requireRelaysPresent(*launching_);
    for (const KernelPtr& kernel : inFlight_) requireRelaysPresent(*kernel);
  } catch (const Fault& fault) {
    lock.unlock();
    context_->session->revoke(fault.failure);
    dropQueued();
  }
}

void Launcher::dropQueued() {
  Lock lock(mutex_);
  const std::deque<KernelPtr> dropped = std::exchange(queued_, {});
  lock.unlock();
  for (const KernelPtr& kernel : dropped) {
    kernel->predecessors.clear();
    kernel->task.onLaunch(*kernel);
    kernel->task.onEnd(false);
  }
}

bool Launcher::isConnecting() {
  const Lock lock(mutex_);
  return started_ && !connector_.outcome().done();
}

bool Launcher::hasQueued() {
  const Lock lock(mutex_);
  return !queued_.empty();
}

bool Launcher::hasKernels() {
  const Lock lock(mutex_);
  return launching_ || !inFlight_.empty();
}

void Launcher::close() {
  Lock lock(mutex_);
  communicator_.close();
  lock.unlock();
  dropQueued();
}

bool Launcher::isDrained() {
  reap();
  const Lock lock(mutex_);
  return !busy_ && inFlight_.empty();
}

void Launcher::freeStreams() {
  stream_ = captureStream_ = nullptr;
  sideStream_.close();
}

}  // namespace multiworld::nccl
