#pragma once

#include <chrono>
#include <string>

namespace multiworld {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();
inline constexpr Duration kForever = Duration::max();

// Returns `start + span`, saturating at kNever.
constexpr Time later(Time start, Duration span) {
  return span >= kNever - start ? kNever : start + span;
}

inline Time deadlineIn(Duration span) {
  return span == kForever ? kNever : later(Clock::now(), span);
}

// Clock::now() as of the kernel's last tick. It is up to 10 ms early, and much quicker to read.
Time coarseNow();

// These conversions saturate at kForever.
Duration fromSeconds(double seconds);
inline Duration fromMilliseconds(std::chrono::milliseconds span) {
  return fromSeconds(std::chrono::duration<double>(span).count());
}

// The remaining time as a poll(2) timeout: rounded up, never negative, and -1 for kNever.
int millisecondsUntil(Time deadline);

// Formats a duration for messages, as in "2.5 s".
std::string describe(Duration span);

}  // namespace multiworld
