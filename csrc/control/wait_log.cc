#include "control/wait_log.h"

#include <algorithm>
#include <cmath>

#include "base/timing.h"

namespace multiworld::control {
namespace {

// The weight that is left after `age`.
double decay(Duration age) {
  return std::exp(-std::chrono::duration<double>(std::max(age, Duration::zero())) / kRecentWaits);
}

}  // namespace

void WaitLog::show(Wait wait) {
  const std::lock_guard lock(mutex_);
  waits_.at(static_cast<size_t>(wait.kind)) = std::move(wait);
}

void WaitLog::clear(Wait::Kind kind) {
  onCall();
  const std::lock_guard lock(mutex_);
  waits_.at(static_cast<size_t>(kind)).reset();
}

std::vector<Wait> WaitLog::current(Time now) const {
  std::vector<Wait> waits;
  const std::lock_guard lock(mutex_);
  for (const std::optional<Wait>& wait : waits_) {
    if (wait && now < wait->expiry) waits.push_back(*wait);
  }
  return waits;
}

void WaitLog::charge(int rank, Time start, Time end, bool isBlocking) {
  if (end <= start) return;
  const std::lock_guard lock(mutex_);
  Account& account = accounts_[rank];
  if (end <= account.chargedUntil) return;
  const Duration span = end - std::max(start, account.chargedUntil);
  account.total += span;
  account.recent *= decay(end - account.chargedUntil);
  if (isBlocking) account.recent += 1 - decay(span);
  account.chargedUntil = end;
}

std::map<int, Duration> WaitLog::totals() const {
  std::map<int, Duration> totals;
  const std::lock_guard lock(mutex_);
  for (const auto& [rank, account] : accounts_) totals[rank] = account.total;
  return totals;
}

std::vector<WaitLog::Share> WaitLog::recentShares(Time now, size_t limit) const {
  // In the first moments of an epoch, any short wait would be a large part of its time.
  const double whole = 1 - decay(std::max(now - start_, kRecentWaits / 10));
  std::vector<Share> shares;
  std::unique_lock lock(mutex_);
  for (const auto& [rank, account] : accounts_) {
    const double part = account.recent * decay(now - account.chargedUntil);
    if (part > 0) shares.push_back({rank, std::min(part / whole, 1.0)});
  }
  lock.unlock();
  std::ranges::sort(shares, std::greater(), &Share::fraction);
  shares.resize(std::min(shares.size(), limit));
  return shares;
}

}  // namespace multiworld::control
