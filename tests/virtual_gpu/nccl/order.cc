// With each launch a rank publishes how many it has made on its other communicators. Two ranks that
// share two communicators agree on those counts exactly if they launch in one order.

#include "nccl/order.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "cuda/device.h"
#include "cuda/knobs.h"

namespace virtual_gpu {
namespace {

struct Count {
  uint64_t token;
  uint64_t launches;
};

// Each device's communicators that were used last, with the latest at the end.
std::mutex recentMutex;
auto* const recent = new std::vector<Count>[kMostDevices];

void remember(std::vector<Count>& counts, Count latest) {
  std::erase_if(counts, [&](const Count& count) { return count.token == latest.token; });
  counts.push_back(latest);
  if (counts.size() > Fabric::Launch::kOthers + 1) counts.erase(counts.begin());
}

bool disagrees(const Fabric::Launch& theirs, uint64_t number, const std::vector<Count>& counts) {
  if (theirs.number != number) return false;
  bool differs = false;
  for (int i = 0; i < Fabric::Launch::kOthers; ++i) {
    const auto same = std::ranges::find(counts, theirs.tokens[i].load(), &Count::token);
    differs |= same != counts.end() && same->launches != theirs.counts[i];
  }
  return differs && theirs.number == number;  // Or the peer has reused the slot meanwhile.
}

}  // namespace

void trackOrder(const Fabric& fabric, int device) {
  const std::lock_guard lock(recentMutex);
  remember(recent[device], {fabric.token, 0});
}

void checkOrder(Fabric& fabric, int device, int rank, int size, uint64_t number) {
  const std::lock_guard lock(recentMutex);
  std::vector<Count>& counts = recent[device];
  remember(counts, {fabric.token, number});
  if (counts.size() == 1) return;
  const size_t slot = number % Fabric::kKeptLaunches;
  Fabric::Launch& own = fabric.launches[rank][slot];
  own.number = 0;
  for (size_t i = 0; i < Fabric::Launch::kOthers; ++i) {
    const Count other = i + 1 < counts.size() ? counts[i] : Count{};
    own.tokens[i].store(other.token, std::memory_order_release);
    own.counts[i].store(other.launches, std::memory_order_release);
  }
  own.number = number;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank || !disagrees(fabric.launches[peer][slot], number, counts)) continue;
    ++knobs.order_inversions;
    if (knobs.report_order != 0) {
      complain("ranks " + std::to_string(rank) + " and " + std::to_string(peer) +
               " launched collectives on two communicators in different orders");
    }
    return;
  }
}

}  // namespace virtual_gpu
