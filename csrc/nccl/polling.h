#pragma once

#include <algorithm>
#include <thread>

#include "nccl/limits.h"

namespace multiworld::nccl {

// Returns whether `isDone()` came true in time. It is for rare waits, and for those in which NCCL
// or CUDA offers nothing to sleep on.
bool pollUntil(Time until, const auto& isDone) {
  const Time start = Clock::now();
  while (!isDone()) {
    const Time now = Clock::now();
    if (now >= until) return false;
    if (now - start < kYieldTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::clamp((now - start) / 10, kShortestPause, kBusyPeriod));
    }
  }
  return true;
}

}  // namespace multiworld::nccl
