#include "nccl/wait_tracker.h"

#include <algorithm>
#include <set>
#include <utility>

#include "nccl/limits.h"

namespace multiworld::nccl {
namespace {

using control::Wait;

// The watchdog sends and reads signatures only once per period, so shorter waits prove nothing.
constexpr Duration kShortestWait = 2 * kMaxBusyPeriod;

}  // namespace

void WaitTracker::onSignature(const Task& task, Time since, int peer, bool isTransfer,
                              uint64_t collective) {
  const Time now = Clock::now();
  if (now - since < kShortestWait || peer == session_.rank()) return;
  if (!isTransfer) return merge({collective, peer, std::chrono::nanoseconds(now - since).count()});
  if (task.committed) session_.waits().charge(peer, since, now);
}

// A Lateness for a collective that is done has been charged, and must not go round for ever.
void WaitTracker::merge(const Lateness& lateness) {
  const bool isValid = lateness.rank >= 0 && lateness.rank < session_.view().size();
  if (isValid && lateness.collective > collectivesDone_ &&
      lateness.nanoseconds > lateness_.nanoseconds) {
    lateness_ = lateness;
  }
}

void WaitTracker::onCollectivesDone(uint64_t collective, Time since) {
  collectivesDone_ = collective;
  if (lateness_.nanoseconds == 0 || lateness_.collective > collective) return;
  const Lateness lateness = std::exchange(lateness_, {});
  if (lateness.rank == session_.rank()) return;
  const Time end = later(since, std::chrono::nanoseconds(lateness.nanoseconds));
  session_.waits().charge(static_cast<int>(lateness.rank), since, std::min(end, Clock::now()));
}

void WaitTracker::setOldest(const Task* task, Time since) {
  if (shown_ && task != nullptr && shown_ == task->position) return;
  if (std::exchange(shown_, std::nullopt)) session_.waits().clear(Wait::Kind::kDevice);
  if (task == nullptr || Clock::now() - since < kShortestWait) return;

  std::set<int> peers;
  task->forEachTransfer([&](const Transfer& transfer, size_t) { peers.insert(transfer.peer); });
  // Where the host runs ahead, a task is queued long before anything waits for it in particular.
  shown_ = task->position;
  shownSince_ = Clock::now() - kShortestWait;
  session_.waits().show({Wait::Kind::kDevice,
                         [text = task->describe() + " over NCCL"] { return text; },
                         task->sequence,
                         {peers.begin(), peers.end()},
                         shownSince_});
}

void WaitTracker::onEnd() {
  if (!std::exchange(shown_, std::nullopt)) return;
  session_.waits().clear(Wait::Kind::kDevice);
  const auto error = session_.status().revokeError();
  if (!error) return;
  for (const int culprit : error->failure.ranks) {
    if (culprit != session_.rank()) session_.waits().charge(culprit, shownSince_, Clock::now());
  }
}

}  // namespace multiworld::nccl
