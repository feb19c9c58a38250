#pragma once

#include <algorithm>
#include <thread>

#include "nccl/limits.h"

namespace multiworld::nccl {

// Polls with backoff, and returns whether `isDone()` became true by `until`. Use it only for rare
// waits, and where NCCL or CUDA has no blocking call.
bool pollUntil(Time until, const auto& isDone) {
  const Time start = Clock::now();
  while (!isDone()) {
    const Time now = Clock::now();
    if (now >= until) return false;
    if (now - start < kYieldTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::clamp((now - start) / 10, kMinPollInterval, kBusyPeriod));
    }
  }
  return true;
}

}  // namespace multiworld::nccl
