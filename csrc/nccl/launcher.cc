#include "nccl/launcher.h"

#include <utility>

#include "base/text.h"

namespace multiworld::nccl {

using State = Communicator::State;

void Launcher::add(TaskPtr task) {
  const std::lock_guard lock(queueMutex_);
  queued_.push_back(std::move(task));
}

TaskPtr Launcher::takeQueued() {
  const std::lock_guard lock(queueMutex_);
  if (queued_.empty()) return nullptr;
  TaskPtr task = std::move(queued_.front());
  queued_.pop_front();
  return task;
}

bool Launcher::hasQueued() {
  const std::lock_guard lock(queueMutex_);
  return !queued_.empty();
}

void Launcher::start(std::optional<Failure> failure) {
  const std::lock_guard lock(mutex_);
  started_ = !failure;
  stillborn_ = std::move(failure);
}

void Launcher::advance(bool reap, bool insist) {
  const auto lock = insist ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock) return;
  try {
    if (hasQueued() && stillborn_) session_.revoke(*stillborn_);
    if (communicator_.isClosed() && !session_.fate().ended() && hasQueued()) {
      throw std::runtime_error("the process is ending, and has closed its NCCL communicator");
    }
    if (reap || flying_.size() >= kMostInFlight) reapEnded();
    if (started_) launchQueued();
  } catch (const std::exception& error) {
    const int rank = session_.rank();
    session_.revoke({Cause::kNccl, {rank}, concat("rank ", rank, " failed: ", error.what())});
    if (launching_) {
      inDoubt_ = std::exchange(launching_, nullptr);
      inDoubt_->launched.finish();
    }
  }
  if (session_.fate().ended()) dropQueued();
}

void Launcher::launchQueued() {
  for (;;) {
    const State state = communicator_.poll();
    if (state == State::kBusy) return;
    if (state == State::kFailed && !session_.fate().ended()) return blameNccl();
    if (launching_) land(state);
    if (state != State::kReady || session_.fate().ended() || flying_.size() >= kMostInFlight)
      return;

    launching_ = takeQueued();
    if (!launching_) return;
    streams_.makeWait(streams_.main(), launching_->ready);
    launching_->ready = nullptr;
    landingBy_ = deadlineIn(kLaunchTime);
    communicator_.launch(*launching_, streams_.main());
  }
}

// Only now is the kernel on the stream. An event recorded any earlier would fire before it.
void Launcher::land(State state) {
  landingBy_ = Time{};
  launching_->end = streams_.mark(streams_.main());
  const TaskPtr task = std::exchange(launching_, nullptr);
  if (state == State::kReady) {
    flying_.push_back(task);
  } else {
    inDoubt_ = task;
  }
  task->launched.finish();
}

// An aborted kernel ends like any other. But both marks are set before the abort begins, so if they
// are still clear after the event has fired, the kernel ran to its proper end.
void Launcher::reapEnded() {
  while (!flying_.empty() && streams_.hasPassed(flying_.front()->end)) {
    flying_.front()->ran = !session_.fate().ended() && !communicator_.isClosed();
    flying_.front()->released.finish();
    flying_.pop_front();
  }
}

void Launcher::blameNccl() {
  blameAt_ = std::min(blameAt_, deadlineIn(kBlamePatience));
  if (Clock::now() < blameAt_) return;
  const int rank = session_.rank();
  session_.revoke(
      {Cause::kNccl, {rank}, concat("NCCL failed on rank ", rank, ": ", communicator_.error())});
}

void Launcher::dropQueued() {
  while (const TaskPtr task = takeQueued()) {
    task->launched.finish();
    task->released.finish();
  }
}

void Launcher::releaseAll() {
  const std::lock_guard lock(mutex_);
  if (launching_) land(State::kClosed);
  reapEnded();
  if (inDoubt_) std::exchange(inDoubt_, nullptr)->released.finish();
  dropQueued();
}

}  // namespace multiworld::nccl
