#include "membership/gossip.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/wire.h"
#include "membership/view.h"

namespace multiworld {
namespace {

size_t bitmapBytes(size_t bits) {
  return (bits + 7) / 8;
}

}  // namespace

std::string News::encode() const {
  Writer out;
  out.put(failure.has_value());
  if (failure) out.put(failure->cause, failure->ranks, failure->detail, inUse);
  out.put(departed, rollCall.has_value());
  if (rollCall) out.put(rollCall->number, rollCall->present);
  out.put(abstained, static_cast<uint32_t>(lobbies.size()));
  for (const Lobby& lobby : lobbies) out.put(lobby.rank, lobby.serial, lobby.waiting);
  return out.take();
}

News News::decode(std::string_view bytes, int size) {
  constexpr size_t kLongestDetail = 4096;
  Reader in(bytes);
  News news;
  if (in.get<bool>()) {
    news.failure = Failure{in.get<Cause>(), readRanks(in, size),
                           printable(in.get<std::string>(), kLongestDetail)};
    news.inUse = in.get<bool>();
  }
  news.departed = readRanks(in, size);
  if (in.get<bool>()) {
    RollCall& call = news.rollCall.emplace(RollCall{});
    in.into(call.number, call.present);
    if (call.present.size() != bitmapBytes(size)) throw ProtocolError("a roll call has a bad size");
  }
  news.abstained = readRanks(in, size);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    Lobby& lobby = news.lobbies.emplace_back();
    in.into(lobby.rank, lobby.serial, lobby.waiting);
    if (lobby.rank < 0 || lobby.rank >= size || lobby.waiting > kMaxMembers) {
      throw ProtocolError("a count of newcomers is impossible");
    }
  }
  return news;
}

News Ledger::learn(const News& news, uint64_t called) {
  News fresh;
  for (const int rank : news.departed) {
    if (departed_[rank]) continue;
    departed_[rank] = true;
    fresh.departed.push_back(rank);
    untold_.departed.push_back(rank);
  }
  for (const int rank : news.abstained) {
    if (!abstained_.insert(rank).second) continue;
    fresh.abstained.push_back(rank);
    untold_.abstained.push_back(rank);
  }
  for (const Lobby& lobby : news.lobbies) {
    if (lobby.serial <= lobbies_[lobby.rank].serial) continue;
    fresh.lobbies.push_back(lobbies_[lobby.rank] = lobby);
    untold_.lobbies.push_back(lobby);
  }
  if (news.failure && !failure_) {
    fresh.failure = untold_.failure = failure_ = news.failure;
    untold_.inUse = inUse_ = news.inUse;
  }
  if (news.rollCall && !failure_ && answer(*news.rollCall, called)) {
    fresh.rollCall = untold_.rollCall = rollCall_;
  }
  return fresh;
}

// Calls for different collectives merge into one for the earliest: whoever has called a later one
// has called that too.
bool Ledger::answer(const RollCall& call, uint64_t called) {
  RollCall merged = rollCall_.value_or(call);
  merged.number = std::min(merged.number, call.number);
  for (size_t i = 0; i < merged.present.size(); ++i) merged.present[i] |= call.present[i];
  if (called >= merged.number) merged.present[rank_ / 8] |= 1U << rank_ % 8;
  return std::exchange(rollCall_, merged) != merged;
}

News Ledger::takeUntold() {
  return std::exchange(untold_, {});
}

News Ledger::everything() const {
  News news{failure_, {}, rollCall_, {abstained_.begin(), abstained_.end()}, {}, inUse_};
  for (const auto& [rank, lobby] : lobbies_) news.lobbies.push_back(lobby);
  for (int rank = 0; std::cmp_less(rank, departed_.size()); ++rank) {
    if (departed_[rank]) news.departed.push_back(rank);
  }
  return news;
}

News Ledger::rollCallFor(uint64_t number) const {
  return {.rollCall = RollCall{number, std::vector<uint8_t>(bitmapBytes(departed_.size()))}};
}

int Ledger::waiting() const {
  uint64_t total = 0;
  for (const auto& [rank, lobby] : lobbies_) {
    const bool lost = failure_ && failure_->isLossOf(rank);
    if (!lost && !departed_[rank]) total += lobby.waiting;
  }
  return static_cast<int>(std::min<uint64_t>(total, kMaxMembers));
}

std::vector<int> Ledger::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rollCall_ && std::cmp_less(rank, departed_.size()); ++rank) {
    const bool present = (rollCall_->present[rank / 8] >> rank % 8 & 1) != 0;
    if (!present && !departed_[rank]) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace multiworld
