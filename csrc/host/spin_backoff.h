#pragma once

#include <algorithm>

namespace multiworld::host {

// Decides whether a synchronous collective spins for its peers, where members may outnumber cores.
// A spin succeeds only if the peers are running meanwhile, so failures make later calls skip it.
class SpinBackoff {
 public:
  bool shouldSpin() {
    if (skips_ == 0) return true;
    --skips_;
    return false;
  }

  // A success counts for little, since the last member to arrive succeeds even on a shared core.
  void onSpin(bool succeeded) {
    backoff_ = succeeded ? std::max(backoff_ - 1, 0) : std::min(2 * backoff_ + 2, kMostSkips);
    skips_ = succeeded ? 0 : backoff_;
  }

 private:
  static constexpr int kMostSkips = 255;

  int backoff_ = 0;
  int skips_ = 0;
};

}  // namespace multiworld::host
