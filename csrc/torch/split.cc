#include "torch/split.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "torch/process_group.h"

namespace multiworld {
namespace {

// `ranks` maps those of `from` to those of `to`. A culprit that `to` lacks is named only in words.
void passOnFailure(World& from, const World& to, std::map<int, int> ranks) {
  from.onBroken([number = from.epoch()->view().epoch, target = std::weak_ptr(to.epoch()),
                 ranks = std::move(ranks)](const BrokenWorld& error) {
    const std::shared_ptr<Epoch> epoch = target.lock();
    if (!epoch || error.epoch != number) return;
    Failure failure{error.failure.cause,
                    {},
                    concat("in world ", quote(error.world), ", ", error.failure.detail)};
    for (const int rank : error.failure.ranks) {
      if (ranks.contains(rank)) failure.ranks.push_back(ranks.at(rank));
    }
    std::ranges::sort(failure.ranks);
    epoch->revoke(std::move(failure));
  });
}

}  // namespace

void shareFate(World& part, World& whole, const std::vector<int>& ranks) {
  std::map<int, int> outwards;
  std::map<int, int> inwards;
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    outwards[rank] = ranks[rank];
    inwards[ranks[rank]] = rank;
  }
  passOnFailure(part, whole, std::move(outwards));
  passOnFailure(whole, part, std::move(inwards));
}

c10::intrusive_ptr<c10d::Backend> splitWorld(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const std::shared_ptr<Epoch> epoch = parent->epoch();
  for (const int rank : ranks) checkedRank(rank, epoch->size(), "member of a split");
  if (std::ranges::count(ranks, epoch->rank()) == 0) return nullptr;
  MULTIWORLD_ASSERT(splitHook != nullptr);
  return splitHook(parent, store, ranks, options);
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupMultiWorld::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  return splitWorld(world(), store, ranks, opts);
}

}  // namespace multiworld
