#include "nccl/engine.h"

#include <algorithm>
#include <system_error>

#include "nccl/calls.h"
#include "nccl/polling.h"
#include "nccl/watchdog.h"

namespace multiworld::nccl {

Engine::Engine(Context context)
    : context_(std::make_shared<const Context>(std::move(context))), watchdog_(Watchdog::get()) {}

std::shared_ptr<Engine> Engine::create(Context context) {
  Nccl::get();
  Cuda::get();
  std::shared_ptr<Engine> engine(new Engine(std::move(context)));
  engine->watchdog_.add(engine);
  // Connect eagerly. A batch between two other members uses the world's communicator, which cannot
  // be created without this member.
  if (engine->context_->size() > 2) engine->connect(kForever);
  return engine;
}

const Operation& Engine::connect(Duration timeout) {
  router_.world().connect();
  Connector& connector = router_.world().connector();
  if (timeout != kForever) connector.setTimeout(timeout);
  return connector.outcome();
}

OperationPtr Engine::submit(std::span<Request> requests, SubmitOptions options) {
  auto task = std::make_shared<Task>(requests, std::move(options));
  validate(task->requests, context_->rank());
  const auto recordReady = [&] { task->ready = recordEvent(device(), task->options.stream); };
  if (!task->options.synchronous) recordReady();

  std::unique_lock lock(submitMutex_);
  task->position = submitted_++;
  task->form = router_.formFor(*task);
  const KernelPtr reserved = router_.tryReserve(task);
  if (!reserved && !task->ready) recordReady();
  if (!task->ready) task->committed = true;  // Later work on the caller's stream depends on it.
  for (uint64_t i = 0; i < task->collectiveCount; ++i) {
    task->sequence = context_->session->nextSequence();
  }
  if (!context_->hasEnded()) context_->host->recorder().add(task);
  context_->session->waits().onCall();
  verifier_.add(task);
  if (!reserved) router_.add(task);
  lock.unlock();

  watchdog_.onTask();
  if (reserved) reserved->launcher.launchReserved(reserved);
  if (context_->hasEnded()) advanceOnHost();  // The watchdog may have dropped this engine.
  return task;
}

// The caller waits for the launch for two reasons. All ranks must launch on different communicators
// in the same order, and call order is the only order that they share. Also, cudaDeviceSynchronize
// covers only kernels that have been launched.
bool Engine::awaitPromptLaunch(Operation& operation, Time until) {
  auto& task = static_cast<Task&>(operation);
  if (!task.routed) return true;
  const auto waitsForPeers = [&task](const Kernel& kernel) {
    const bool isStalled = Clock::now() >= kernel.launcher.lastProgress() + kLaunchTimeout;
    return (isStalled && task.collectiveCount == 0) || kernel.launcher.awaitsConnection();
  };
  return std::ranges::any_of(task.kernels, waitsForPeers) ||
         task.await([&task] { return task.launched.done(); }, until);
}

void Engine::advanceOnHost() {
  // After the epoch has ended, drop unlaunched kernels first and wait for the verifier's lock, so
  // that a caller that has seen the end never finds a launched task still pending.
  const bool ended = context_->hasEnded();
  if (ended) {
    router_.advance();
    for (const auto& launcher : router_.launchers()) launcher->watch();
  }
  verifier_.advance(ended);
  router_.advance();
}

bool Engine::awaitLaunch(const OperationPtr& operation, Time until) {
  const auto task = std::static_pointer_cast<Task>(operation);
  task->committed = true;
  return driveLaunch(task, until);
}

bool Engine::driveLaunch(const TaskPtr& task, Time until) {
  const auto isLaunched = [&task] { return task->launched.done(); };
  while (!isLaunched()) {
    // The router may be waiting for the peer's call signature.
    if (!task->routed || context_->hasEnded()) advanceOnHost();
    if (Clock::now() >= until) break;
    const Time slice = std::min(until, deadlineIn(task->routed ? kIdlePeriod : kBusyPeriod));
    if (task->routed || !verifier_.awaitMessage(task, slice)) task->await(isLaunched, slice);
  }
  return isLaunched();
}

bool Engine::poll(const Operation& operation) {
  const auto& task = static_cast<const Task&>(operation);
  if (task.done()) return true;
  if (task.routed) {
    for (const Kernel& kernel : task.kernels) kernel.launcher.reap();
  }
  advanceOnHost();
  return task.done();
}

// Blocks on each stage in turn: the launch, the end of the kernels, and the peers' control
// messages.
bool Engine::wait(const OperationPtr& operation, Time until) {
  const auto task = std::static_pointer_cast<Task>(operation);
  if (!driveLaunch(task, until)) return false;
  const auto hasEnded = [&task] { return task->released.done() || task->done(); };
  const auto pollsEnded = [&] { return poll(*task) || hasEnded(); };
  if (!pollUntil(task->monitored ? Time() : std::min(until, deadlineIn(kYieldTime)), pollsEnded)) {
    if (Clock::now() >= until) return false;
    monitor(task);
    if (!task->await(hasEnded, until)) return poll(*task);
  }
  for (;;) {
    verifier_.advance(true);
    if (task->done() || Clock::now() >= until) return task->done();
    // Wait in short slices. The result may also depend on an earlier task's kernel, whose end is
    // not signalled by any message.
    const Time slice = std::min(until, deadlineIn(kBusyPeriod));
    if (!verifier_.awaitMessage(task, slice)) task->await([&task] { return task->done(); }, slice);
  }
}

// Starts a thread that blocks in cudaEventSynchronize until the task's kernels end. The caller
// cannot block there itself, because neither Ctrl-C nor a timeout interrupts that call.
void Engine::monitor(const TaskPtr& task) {
  if (task->monitored.exchange(true)) return;
  try {
    startThread("mw-nccl-wait", [self = shared_from_this(), task] {
      try {
        Cuda::get().initThread(self->device());
        for (const Kernel& kernel : task->kernels) {
          if (kernel.onStream) synchronizeEvent(kernel.end);
          kernel.launcher.reap(true);
        }
        self->verifier_.advance();  // Notify the peers without waiting for the caller to wake up.
      } catch (const std::runtime_error& error) {
        if (!self->watchdog_.isStopped()) self->context_->fail(error.what());
      }
    });
  } catch (const std::system_error&) {
    task->monitored = false;  // The watchdog will detect the kernel's end, a little later.
  }
}

void Engine::expedite(Operation& operation) {
  watchdog_.expedite(static_cast<Task&>(operation));
}

std::vector<OperationPtr> Engine::pending() {
  const std::vector<TaskPtr> tasks = verifier_.pending();
  return {tasks.begin(), tasks.end()};
}

bool Engine::runsOnCallersStream(const Operation& operation) const {
  return !static_cast<const Task&>(operation).ready;
}

void Engine::fence(const Operation& operation, StreamHandle stream) {
  const auto& task = static_cast<const Task&>(operation);
  const bool capturing = isCapturing(stream);
  if (capturing && !task.options.captured) {
    throw std::invalid_argument(
        "a CUDA graph cannot wait for an operation from before its capture: wait for that first");
  }
  // After its capture has ended, a captured operation exists only inside the graph.
  if (capturing || !task.options.captured) task.enqueueWait(stream);
}

Stream Engine::streamForFuture(const Operation& operation, StreamHandle current) {
  const auto& task = static_cast<const Task&>(operation);
  const auto unowned = [](StreamHandle stream) { return Stream(Stream(), stream); };
  if (!task.routed || !task.kernels.front().onStream) return unowned(current);
  const Kernel& kernel = task.kernels.front();
  // A new stream would join the capture, and cudaStreamEndCapture would fail because of it.
  if (task.options.captured) return unowned(isCapturing(current) ? kernel.stream : current);
  return task.kernels.size() == 1 ? kernel.launcher.sideStream().acquire(task.position)
                                  : createStream();
}

float Engine::elapsedMilliseconds(const Operation& operation) const {
  const auto& task = static_cast<const Task&>(operation);
  if (!task.options.timed) {
    throw std::runtime_error(
        "this operation was not timed: set TORCH_NCCL_ENABLE_TIMING=1, or call the group's "
        "_enable_collectives_timing() before it, outside any CUDA graph");
  }
  const auto hasEnded = [](const Kernel& kernel) {
    return kernel.onStream && isEventComplete(kernel.end);
  };
  if (!task.routed || !std::ranges::all_of(task.kernels, hasEnded)) {
    throw std::runtime_error("an operation has a duration only once its kernel has ended");
  }
  float longest = 0;
  for (const Kernel& kernel : task.kernels) {
    longest = std::max(longest, millisecondsBetween(kernel.start, kernel.end));
  }
  return longest;
}

void Engine::fenceAborted(StreamHandle stream) {
  if (!context_->hasEnded()) return;
  pollUntil(kNever, [this] {  // Wait for launches in progress, which the abort interrupts.
    advanceOnHost();
    return isIdle();
  });
  // Only log a CUDA error here: it must not hide the epoch's error, and after one the device runs
  // no more kernels.
  for (const auto& launcher : router_.launchers()) {
    runLogged([&] { launcher->enqueueWait(stream); });
  }
}

// Leaves all progress to the watchdog, since the calling thread may have another current device.
void Engine::flush(Time since) {
  pollUntil(later(since, kFlushTimeout), [&] {
    if (isIdle() || context_->hasEnded() || watchdog_.isStopped()) return true;
    const auto isCommitted = [](const TaskPtr& task) { return task->committed.load(); };
    return Clock::now() > since + kLeaveTimeout &&
           std::ranges::none_of(verifier_.pending(), isCommitted);
  });
}

bool Engine::hasLostResults() {
  if (!context_->hasEnded()) return false;
  verifier_.advance(true);
  return verifier_.hasLostResults();
}

bool Engine::hasKernels() {
  return std::ranges::any_of(router_.launchers(), &Launcher::hasKernels);
}

void Engine::watch() {
  onStatusChange();
  advanceOnHost();
  for (const auto& launcher : router_.launchers()) {
    launcher->connector().watch(launcher->hasQueued());
    launcher->watch();
  }
}

void Engine::pollDevice() {
  if (tearingDown_) return;
  try {
    Cuda::get().initThread(device());
  } catch (const std::runtime_error& error) {
    return context_->fail(error.what());
  }
  for (const auto& launcher : router_.launchers()) {
    launcher->reap();
    launcher->pollError();
  }
  verifier_.advance();
}

void Engine::onStatusChange() {
  // At process exit an idle engine skips the teardown: CUDA is being unloaded, and the driver frees
  // everything anyway.
  if (context_->hasEnded() && !(watchdog_.isStopped() && isIdle())) tearDown();
}

void Engine::onExit(Time since) {
  // Let a communicator's init finish, because the other members would see its abort as an error.
  const auto launchers = router_.launchers();
  const auto isInsideNccl = [](const auto& launcher) {
    return launcher->connector().isInsideNccl();
  };
  pollUntil(later(since, kExitTimeout),
            [&] { return std::ranges::none_of(launchers, isInsideNccl); });
  if (!isIdle() || std::ranges::any_of(launchers, &Launcher::isConnecting)) tearDown();
}

void Engine::tearDown() {
  if (tearingDown_.exchange(true)) return;
  try {
    startThread("mw-nccl-abort", [self = shared_from_this()] { self->runTeardown(); });
  } catch (const std::system_error&) {
    tearingDown_ = false;  // The watchdog tries again.
  }
}

// The only teardown path, also after an orderly leave. A task's success proves that the peers have
// received its data, so ncclCommDestroy would add nothing over ncclCommAbort but a wait for them.
void Engine::runTeardown() {
  router_.close();
  const auto launchers = router_.launchers();
  const Nccl& nccl = Nccl::get();

  // Make no CUDA call until all abort flags are set. It could block behind another thread that is
  // waiting for one of the kernels to be aborted.
  nccl.ncclGroupStart();
  const Time forceAt = deadlineIn(kAbortDelay);
  pollUntil(kNever, [&] {
    const auto isAborted = [&](const auto& launcher) {
      return launcher->communicator().tryAbort(Clock::now() >= forceAt);
    };
    return std::ranges::count_if(launchers, isAborted) == std::ssize(launchers);
  });
  advanceOnHost();

  runLogged([this] { Cuda::get().initThread(device()); });
  pollUntil(kNever, [&] {
    return std::ranges::count_if(launchers, &Launcher::isDrained) == std::ssize(launchers);
  });
  advanceOnHost();

  // ncclGroupEnd frees pinned memory, which waits for every kernel on the device and can block
  // other threads' CUDA calls meanwhile. With another world's receive pending, that could last
  // forever. So wait until no world has a kernel on the device.
  pollUntil(kNever, [this] { return !watchdog_.hasKernelsOn(device()); });
  for (const auto& launcher : launchers) launcher->freeStreams();
  nccl.ncclGroupEnd();
  watchdog_.remove(*this);
}

}  // namespace multiworld::nccl
