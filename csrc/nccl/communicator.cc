#include "nccl/communicator.h"

#include <algorithm>

#include "nccl/calls.h"
#include "nccl/polling.h"

namespace multiworld::nccl {

std::optional<std::string> Communicator::inGroup(const auto& calls) {
  std::unique_lock lock(mutex_);
  if (closed_) return "the communicator has been closed";
  inUse_ = true;
  lock.unlock();

  nccl_.ncclGroupStart();
  const Result queued = calls();

  // The group must end even after an error, or this thread's later calls would become part of it.
  // On a nonblocking communicator ncclGroupEnd only starts an async job. The lock is then held
  // across the call, so that an abort cannot race with the start of the job.
  if (!settings_.blocking) lock.lock();
  Result result = nccl_.ncclGroupEnd();
  if (!lock) lock.lock();
  const bool startedAfterAbort = aborted_;
  lock.unlock();

  // ncclCommAbort joins the async job that is running, and polling that job afterwards would use
  // freed memory. Only a job that started after the abort may still be polled.
  pollUntil(kNever, [&] {
    const std::lock_guard polling(mutex_);
    const bool mayPoll = handle_ != nullptr && (!aborted_ || startedAfterAbort);
    if (result == Result::kInProgress && mayPoll) {
      const Result status = nccl_.ncclCommGetAsyncError(handle_, &result);
      if (status != Result::kSuccess) result = status;
    }
    inUse_ = result == Result::kInProgress && mayPoll;
    return !inUse_;
  });
  if (queued != Result::kSuccess && queued != Result::kInProgress) result = queued;
  return result == Result::kSuccess ? std::nullopt : std::optional(nccl_.describe(result));
}

// Inside a group, ncclCommInitRankConfig returns the handle before NCCL waits for the other ranks,
// so that another thread can abort the wait.
std::optional<std::string> Communicator::init(const UniqueId& id) {
  Config config{
      .blocking = settings_.blocking ? 1 : 0,
      .cgaClusterSize = settings_.cgaClusterSize,
      .minCTAs = settings_.minCTAs,
      .maxCTAs = settings_.maxCTAs != kUnset ? settings_.maxCTAs
                                             : std::max(kDefaultMaxChannels, settings_.minCTAs),
      .netName = settings_.netName.empty() ? nullptr : settings_.netName.c_str(),
  };
  return inGroup([&] {
    CommHandle handle = nullptr;
    const Result result =
        nccl_.ncclCommInitRankConfig(&handle, members_.size(), id, members_.commRank, &config);
    const std::lock_guard lock(mutex_);
    handle_ = handle;
    return result;
  });
}

std::optional<std::string> Communicator::launch(const Kernel& kernel, StreamHandle stream) {
  return inGroup([&] { return enqueue(kernel, members_, handle_, stream); });
}

std::optional<std::string> Communicator::pollError() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || handle_ == nullptr || inUse_ || closed_) return std::nullopt;
  Result error = Result::kSuccess;
  const Result status = nccl_.ncclCommGetAsyncError(handle_, &error);
  if (status != Result::kSuccess) error = status;
  return error == Result::kSuccess ? std::nullopt : std::optional(nccl_.describe(error));
}

bool Communicator::tryAbort(bool force) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return true;
  if (inUse_ && (!force || handle_ == nullptr)) return false;
  if (handle_ != nullptr) nccl_.ncclCommAbort(handle_);
  aborted_ = true;
  return true;
}

}  // namespace multiworld::nccl
