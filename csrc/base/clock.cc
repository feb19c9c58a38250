#include "base/clock.h"

#include <algorithm>
#include <ctime>
#include <limits>

#include "base/text.h"

namespace multiworld {

using Seconds = std::chrono::duration<double>;

Time coarseNow() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

Duration fromSeconds(double seconds) {
  constexpr double kCentury = 3.2e9;
  return seconds >= kCentury ? kForever : std::chrono::duration_cast<Duration>(Seconds(seconds));
}

int millisecondsUntil(Time deadline) {
  if (deadline == kNever) return -1;
  const int64_t left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<int64_t>(left, 0, std::numeric_limits<int>::max()));
}

std::string describe(Duration span) {
  return concat(Seconds(span).count(), " s");
}

}  // namespace multiworld
