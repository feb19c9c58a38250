// monitoredBarrier() is an ordinary barrier, which already reports the ranks that are late. It adds
// Gloo's wording to the error, because programs and torch's own tests match that text.

#include <algorithm>

#include "base/text.h"
#include "torch/errors.h"
#include "torch/process_group.h"

namespace multiworld {
namespace {

std::string describeLikeGloo(int rank, const Failure& failure, bool listAllRanks) {
  std::string text;
  if (failure.cause == Cause::kTimeout) {
    text += concat("Rank ", rank, " timed out in monitoredBarrier. ");
  }
  if (!failure.ranks.empty()) {
    const size_t named = listAllRanks ? failure.ranks.size() : 1;
    text += listAllRanks ? "Ranks " : "Rank ";
    for (size_t i = 0; i < named; ++i) text += concat(i == 0 ? "" : ", ", failure.ranks[i]);
    text += " failed to pass monitoredBarrier. ";
  }
  if (rank != 0 && std::ranges::count(failure.ranks, rank) == 0) {
    text += concat("Rank ", rank,
                   " successfully reached monitoredBarrier, but received errors while waiting "
                   "for send/recv from rank 0 and the other members. ");
  }
  return concat(text, "The cause: ", failure.detail);
}

}  // namespace

void ProcessGroupMultiWorld::monitoredBarrier(const c10d::BarrierOptions& opts, bool waitAllRanks) {
  c10d::BarrierOptions bounded = opts;
  // For other operations a zero timeout means "not set". Here it means that every rank must have
  // arrived already.
  if (bounded.timeout.count() == 0) bounded.timeout = std::chrono::milliseconds(1);
  const std::shared_ptr<Epoch> epoch = world()->epoch();
  try {
    barrier(bounded)->wait();
  } catch (const BrokenWorldError& error) {
    Failure failure = error.broken.failure;
    failure.detail = describeLikeGloo(epoch->rank(), failure, waitAllRanks);
    throw BrokenWorldError(
        BrokenWorld(error.world, error.epoch, std::move(failure), epoch->view().labelOf()));
  }
}

}  // namespace multiworld
