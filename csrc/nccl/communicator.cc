#include "nccl/communicator.h"

#include <thread>
#include <utility>

namespace multiworld::nccl {

void Communicator::open(const UniqueId& id) {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kAbsent) return;
  Config config;
  const Result result = nccl_.ncclCommInitRankConfig(&handle_, team_.size, id, team_.rank, &config);
  note(result == Result::kSuccess ? Result::kInProgress : result);
}

Communicator::State Communicator::poll() {
  // open() can wait for CUDA under the lock, and the poller must not wait with it.
  if (state_ == State::kAbsent) return State::kAbsent;
  const std::lock_guard lock(mutex_);
  if (state_ == State::kBusy || state_ == State::kReady) {
    Result pending = Result::kSuccess;
    const Result asked = nccl_.ncclCommGetAsyncError(handle_, &pending);
    note(asked == Result::kSuccess ? pending : asked);
  }
  return state_;
}

bool Communicator::launch(const Task& task, StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kReady) return false;
  hasLaunched_ = true;
  note(issue(task.entries, team_, handle_, stream));
  return true;
}

void Communicator::note(Result result) {
  if (result == Result::kSuccess || result == Result::kInProgress) {
    state_ = result == Result::kSuccess ? State::kReady : State::kBusy;
    return;
  }
  error_ = nccl_.describe(result);
  state_ = State::kFailed;
}

void Communicator::abort(const std::function<void()>& selectDevice) {
  const Time limit = deadlineIn(kLandingPatience);
  std::unique_lock lock(mutex_);
  while (hasLaunched_ && state_ == State::kBusy && Clock::now() < limit) {
    lock.unlock();
    if (poll() == State::kBusy) std::this_thread::sleep_for(kBusyPeriod);
    lock.lock();
  }
  state_ = State::kClosed;
  CommHandle handle = std::exchange(handle_, nullptr);
  lock.unlock();
  if (handle == nullptr) return selectDevice();

  // Inside a group NCCL only raises its flag, and leaves all that needs CUDA to the group's end.
  nccl_.ncclGroupStart();
  nccl_.ncclCommAbort(handle);
  selectDevice();
  nccl_.ncclGroupEnd();
}

}  // namespace multiworld::nccl
