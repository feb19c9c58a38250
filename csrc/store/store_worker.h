#pragma once

#include <condition_variable>

#include "base/timing.h"
#include "io/event_loop.h"

namespace multiworld::store {

// Waits a moment for a thread's last calls to a store, which are only a courtesy. It waits on for
// as long as `holdsPort()`: a store that this process hosts may be slow but is not frozen, and its
// port is free only once the calls have ended.
void awaitStoreWorker(EventLoop::Lock& lock, std::condition_variable& changed, const auto& isDone,
                      const auto& holdsPort) {
  const Time limit = deadlineIn(kStoreTimeout);
  while (!changed.wait_for(lock, kLeaveTimeout, isDone)) {
    if (!holdsPort() || Clock::now() > limit) return;
  }
}

}  // namespace multiworld::store
