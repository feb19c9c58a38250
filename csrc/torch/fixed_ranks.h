#pragma once

#include <atomic>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "base/text.h"
#include "membership/view.h"

namespace multiworld {

// Remembers the size and the ranks of the epoch in which data was sharded, to refuse calls once
// they have changed. Any thread may use it.
class FixedRanks {
 public:
  FixedRanks(std::string world, const View& view) : world_(std::move(world)), checked_(view.epoch) {
    for (int rank = 0; rank < view.size(); ++rank) ranks_[view.members[rank].id] = rank;
  }

  // Throws std::invalid_argument unless `view` has the same size and no member has another rank in
  // it. Every survivor gets the same answer, so none waits for a peer that was refused.
  void require(const View& view) {
    if (view.epoch == checked_) return;
    if (view.size() != std::ssize(ranks_)) {
      refuse(concat("it had ", ranks_.size(), " members and has ", view.size()));
    }
    for (int rank = 0; rank < view.size(); ++rank) {
      const auto before = ranks_.find(view.members[rank].id);
      if (before != ranks_.end() && before->second != rank) {
        const std::string now = concat("rank ", rank);
        refuse(concat("rank ", before->second, " has become ", now),
               labelsFor(now, view.labelOf()));
      }
    }
    checked_ = view.epoch;
  }

 private:
  [[noreturn]] void refuse(const std::string& change, const std::string& labels = "") const {
    throw std::invalid_argument(
        concat("this group belongs to a mesh or a sharded model from before world ", quote(world_),
               " regrouped: ", change, ". Make a new mesh, and shard the model again", labels));
  }

  const std::string world_;
  std::unordered_map<MemberId, int> ranks_;
  std::atomic<uint64_t> checked_;  // The last epoch in which the ranks held.
};

}  // namespace multiworld
