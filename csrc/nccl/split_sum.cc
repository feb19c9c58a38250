#include "nccl/split_sum.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/error.h"
#include "base/text.h"

namespace multiworld::nccl {
namespace {

// A block's number is source * size + destination. The hash is odd, so its product with a nonzero
// size difference is never zero modulo 2^64.
uint64_t hashOf(uint64_t block) {
  constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  uint64_t hash = (block + 1) * kMultiplier;
  for (int round = 0; round < 2; ++round) hash = (hash ^ hash >> 31) * kMultiplier;
  return hash | 1;
}

}  // namespace

SplitSum SplitSum::of(const collectives::Call& call, collectives::Team team) {
  SplitSum sum;
  const auto count = [&](uint64_t source, uint64_t destination, uint64_t bytes) {
    const uint64_t block = source * team.size + destination;
    sum.add({bytes * hashOf(block), bytes, bytes * block});
  };
  for (int peer = 0; peer < team.size; ++peer) {
    count(team.rank, peer, call.sent[peer].size());
    count(peer, team.rank, -call.received[peer].size());
  }
  return sum;
}

void SplitSum::add(const SplitSum& other) {
  hashed += other.hashed;
  bytes += other.bytes;
  weighted += other.weighted;
}

void SplitSum::requireZero(const collectives::Signature& call, int size) const {
  if (hashed == 0 && bytes == 0 && weighted == 0) return;
  const auto excess = static_cast<int64_t>(bytes);
  const bool isNegative = excess < 0;
  const uint64_t block =
      excess == 0 ? 0 : (isNegative ? -weighted : weighted) / (isNegative ? -bytes : bytes);
  if (hashed == bytes * hashOf(block) && std::cmp_less(block / size, size)) {
    const int source = static_cast<int>(block / size);
    const int destination = static_cast<int>(block % size);
    throw Fault({Cause::kMismatch,
                 {std::min(source, destination), std::max(source, destination)},
                 concat("in ", call.describe(), ", rank ", source, " sends rank ", destination, " ",
                        std::abs(excess) / sizeOf(call.dtype), isNegative ? " fewer" : " more",
                        " elements than that rank expects")});
  }
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  throw Fault({Cause::kMismatch, ranks,
               concat("in ", call.describe(), ", several blocks differ in size between their ",
                      "senders and receivers: compare the ranks' split sizes")});
}

}  // namespace multiworld::nccl
