#include "nccl/engine.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/text.h"
#include "nccl/connect.h"
#include "nccl/poller.h"

namespace multiworld::nccl {

Engine::Engine(std::shared_ptr<control::Session> session, std::shared_ptr<host::Engine> host,
               int device)
    : session_(std::move(session)),
      host_(std::move(host)),
      poller_(Poller::get()),
      communicator_({session_->rank(), session_->view().size()}),
      streams_(std::make_shared<Streams>(device)),
      launcher_(*session_, communicator_, *streams_),
      auditor_(*session_, *host_) {}

std::shared_ptr<Engine> Engine::create(std::shared_ptr<control::Session> session,
                                       std::shared_ptr<host::Engine> host, int device) {
  std::shared_ptr<Engine> engine(new Engine(std::move(session), std::move(host), device));
  try {
    startThread("mw-nccl-connect", [engine] { engine->connectHere(); });
  } catch (const std::system_error&) {
    engine->streams_->close();
    throw;
  }
  engine->poller_.add(engine);
  return engine;
}

void Engine::connectHere() {
  std::optional<Failure> failure;
  try {
    Cuda::get().adoptThread(streams_->device());
    connect(communicator_, streams_->device(), *session_, *host_);
  } catch (const Fault& fault) {
    failure = fault.failure;
  } catch (const std::exception& error) {
    const int rank = session_->rank();
    failure = {
        Cause::kNccl, {rank}, concat("NCCL did not start on rank ", rank, ": ", error.what())};
  }
  if (failure && failure->cause != Cause::kLeft) session_->revoke(*failure);
  launcher_.start(failure);
  connected_.finish(failure ? std::make_exception_ptr(Fault(*failure)) : nullptr);
  poller_.wake();
}

TaskPtr Engine::submit(std::vector<Entry> entries, StreamHandle stream, Duration timeout) {
  validate(entries, session_->rank());
  auto task = std::make_shared<Task>(std::move(entries));
  task->timeout = timeout;
  task->deadline = deadlineIn(timeout);
  task->ready = streams_->mark(stream);
  {
    const std::lock_guard lock(submitting_);
    task->position = submitted_++;
    for (const Entry& entry : task->entries) {
      if (!std::holds_alternative<Collective>(entry)) continue;
      task->number = session_->numberCollective();
      ++task->collectiveCount;
    }
    if (!session_->fate().ended()) host_->history().add(task);
    auditor_.add(task);
    launcher_.add(task);
  }
  if (session_->fate().ended()) {
    advance(true);  // The poller may be done with this engine.
  } else {
    launcher_.advance(false);
  }
  poller_.wake();
  return task;
}

void Engine::advance(bool insist) {
  launcher_.advance(true, insist);
  // Whoever has seen the epoch end must not be told that a launched task is still pending.
  auditor_.advance(insist || session_->fate().ended());
}

bool Engine::awaitLaunch(const Task& task, Time until) {
  return pollUntil(until, [&] {
    if (task.launched.done()) return true;
    launcher_.isLanding() ? launcher_.advance(false) : advance();
    return task.launched.done();
  });
}

bool Engine::wait(const Operation& operation, Time until) {
  return pollUntil(until, [&] { return poll(operation); });
}

bool Engine::poll(const Operation& operation) {
  if (!operation.done()) advance();
  return operation.done();
}

void Engine::fence(StreamHandle stream) {
  if (!session_->fate().ended()) return;
  pollUntil(kNever, [this] {  // For a launch to land, which the abort sees to.
    advance();
    return auditor_.isIdle();
  });
  // An error is not to hide the world's own, and after one CUDA runs nothing more.
  runLogged([&] { streams_->makeWait(stream, streams_->mark(streams_->main())); });
}

// The poller does the work, since this thread's device may be another.
void Engine::flush(Time since) {
  pollUntil(later(since, kFlushPatience), [&] {
    if (auditor_.isIdle() || session_->fate().ended() || poller_.isStopped()) return true;
    const auto isCommitted = [](const TaskPtr& task) { return task->committed.load(); };
    return Clock::now() > since + kFarewellPatience && std::ranges::none_of(open(), isCommitted);
  });
}

Duration Engine::serve() {
  onFate();
  auditor_.advance();  // First, so that claims and deadlines do not wait for CUDA.
  try {
    Cuda::get().adoptThread(streams_->device());
    advance();
  } catch (const std::exception& error) {
    const int rank = session_->rank();
    session_->revoke({Cause::kNccl, {rank}, concat("rank ", rank, " failed: ", error.what())});
  }
  warnIfUnconnected();
  if (launcher_.isLanding()) return kLaunchPeriod;
  return auditor_.isIdle() ? kIdlePeriod : kBusyPeriod;
}

void Engine::warnIfUnconnected() {
  if (connected_.done() || auditor_.isIdle()) return;
  if (!warnAt_) warnAt_ = deadlineIn(kConnectWarningTime);
  if (Clock::now() < *warnAt_) return;
  warnAt_ = kNever;
  logLine(LogLevel::kWarning,
          concat("rank ", session_->rank(), " has waited ", describe(kConnectWarningTime),
                 " for a world's NCCL communicator, which needs every member, even for a send. One "
                 "takes part from its first CUDA operation, or from the start if it is given "
                 "device= or device_id=; one with transport=\"host\" never does"));
}

void Engine::onFate() {
  // As the process exits, CUDA is being unloaded, and the driver frees everything anyway.
  if (session_->fate().ended() && !(poller_.isStopped() && auditor_.isIdle())) tearDown();
}

void Engine::onExit() {
  if (!auditor_.isIdle()) tearDown();
}

void Engine::tearDown() {
  if (tearingDown_.exchange(true)) return;
  try {
    startThread("mw-nccl-abort", [self = shared_from_this()] { self->tearDownHere(); });
  } catch (const std::system_error&) {
    tearingDown_ = false;  // The poller tries again.
  }
  poller_.wake();
}

// The one way down, for a goodbye too. Verdicts prove that peers have all they were sent, so NCCL's
// orderly ending would add only a wait for them.
void Engine::tearDownHere() {
  communicator_.abort(
      [this] { runLogged([this] { Cuda::get().adoptThread(streams_->device()); }); });
  streams_->close();
  launcher_.releaseAll();
  auditor_.advance(true);
  poller_.remove(*this);
}

}  // namespace multiworld::nccl
