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

  // Even after an error the group must end, or this thread's later calls would join it. On a
  // nonblocking communicator the end only starts a job, which the abort must not race with.
  if (!settings_.blocking) lock.lock();
  Result result = nccl_.ncclGroupEnd();
  if (!lock) lock.lock();
  const bool startedAfterAbort = aborted_;
  lock.unlock();

  // An abort joins the job that it finds, and polling that one would use freed memory.
  pollUntil(kNever, [&] {
    const std::lock_guard polling(mutex_);
    const bool mayPoll = handle_ != nullptr && (!aborted_ || startedAfterAbort);
    if (result == Result::kInProgress && mayPoll) {
      const Result asked = nccl_.ncclCommGetAsyncError(handle_, &result);
      if (asked != Result::kSuccess) result = asked;
    }
    inUse_ = result == Result::kInProgress && mayPoll;
    return !inUse_;
  });
  if (queued != Result::kSuccess && queued != Result::kInProgress) result = queued;
  return result == Result::kSuccess ? std::nullopt : std::optional(nccl_.describe(result));
}

// In a group, NCCL hands out the handle before it waits for the other members.
std::optional<std::string> Communicator::open(const UniqueId& id) {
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
        nccl_.ncclCommInitRankConfig(&handle, members_.size(), id, members_.own, &config);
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
  const Result asked = nccl_.ncclCommGetAsyncError(handle_, &error);
  if (asked != Result::kSuccess) error = asked;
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
