// The members of World that move it from one epoch to the next.

#include <algorithm>
#include <cstring>

#include "base/crypto.h"
#include "base/log.h"
#include "world/world.h"

namespace multiworld {
namespace {

// A new epoch that fails before it has linked up leads to another round, up to this many.
constexpr int kMostRounds = 10;

// Lets one thread at a time change a world's members.
Subscription exclusively(std::atomic<bool>& busy) {
  if (busy.exchange(true)) throw RegroupError("another thread of this member is regrouping it");
  return Subscription([&busy] { busy = false; });
}

std::string toHex(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += concat(std::hex, byte >> 4, byte & 15);
  return text;
}

std::string fromHex(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  if (text.size() % 2 != 0 || text.find_first_not_of(kDigits) != std::string_view::npos) {
    throw ProtocolError("it is not hexadecimal");
  }
  std::string bytes;
  for (size_t at = 0; at < text.size(); at += 2) {
    bytes += static_cast<char>(kDigits.find(text[at]) << 4 | kDigits.find(text[at + 1]));
  }
  return bytes;
}

// Nobody hosts a store on behalf of such a view, so its arbiter is the majority.
View viewOf(const std::vector<std::string>& handles) {
  View view{0, {}, {0, Arbiter::kMajority}};
  for (const std::string& handle : handles) {
    try {
      const std::string bytes = fromHex(handle);
      Reader in(bytes);
      if (in.get<uint16_t>() != control::kProtocolVersion)
        throw ProtocolError("its release differs");
      view.epoch = std::max(view.epoch, in.get<uint64_t>() + 1);
      Card card = Card::read(in);
      if (view.rankOf(card.id) >= 0) throw ProtocolError("it is listed twice");
      view.members.push_back(std::move(card));
    } catch (const ProtocolError& error) {
      throw std::invalid_argument(concat("handle ", view.size(), " is no good: ", error.what()));
    }
  }
  return view;
}

}  // namespace

void World::regroup(Duration patience, const Interrupt& interrupt) {
  const auto explain = [this](const std::exception& why) {
    return concat("world ", quote(name_), " did not regroup: ", why.what());
  };
  const std::shared_ptr<Epoch> before = epoch();
  try {
    const Subscription turn = exclusively(regrouping_);
    if (assembly_) {
      goRounds(patience, interrupt);
    } else if (before->fate().ended()) {  // Its imaginary members all come back.
      const std::lock_guard changing(changing_);
      if (destroyed_) throw RegroupError("this member has left it");
      View view = before->view();
      ++view.epoch;
      before->leave({});
      const auto seat = std::make_shared<control::Seat>(
          runtime_.plane,
          control::SeatOptions{.world = name_, .id = view.members[before->rank()].id});
      startEpoch(seat, std::move(view));
    }
  } catch (const EvictedError& error) {
    destroy();
    throw EvictedError(explain(error));
  } catch (const RegroupError& error) {
    throw RegroupError(explain(error));
  }
  if (const auto after = epoch(); after != before) {
    logLine(LogLevel::kInfo, concat("world ", quote(name_), " is in epoch ", after->view().epoch,
                                    ", as rank ", after->rank(), " of ", after->size()));
  }
}

void World::goRounds(Duration patience, const Interrupt& interrupt) {
  for (int round = 1;; ++round) {
    const ViewPtr view = assembly_->regroup(epoch()->view().epoch, deadlineIn(patience), interrupt);
    const auto failure = view ? tryEpoch(*view, std::nullopt, interrupt) : std::nullopt;
    if (!failure) return;
    if (round == kMostRounds) {
      throw RegroupError(concat(round, " new epochs in a row failed; in the last, ", *failure));
    }
  }
}

std::string World::handle() const {
  const auto current = epoch();
  Writer out;
  current->view().members[current->rank()].write(
      out.put(control::kProtocolVersion, current->view().epoch));
  return toHex(out.take());
}

void World::reconfigure(uint64_t number, const std::vector<std::string>& handles, Duration patience,
                        const Interrupt& interrupt) {
  View view = viewOf(handles);
  if (!assembly_ || std::ranges::count(handles, handle()) == 0) {
    throw std::invalid_argument("the handles must include this member's current one");
  }
  if (const std::lock_guard lock(mutex_); std::exchange(lastNumber_, number) == number) {
    throw std::invalid_argument(concat("the uuid ", number, " has been used already"));
  }
  impose(std::move(view), number, patience, interrupt);
}

void World::shrink(const std::vector<int64_t>& excluded, Duration patience,
                   const Interrupt& interrupt) {
  const auto current = epoch();
  const View& before = current->view();
  View view{before.epoch + 1, {}, {0, Arbiter::kMajority}};
  for (int rank = 0; rank < before.size(); ++rank) {
    if (std::ranges::count(excluded, rank) == 0) view.members.push_back(before.members[rank]);
  }
  if (!assembly_ || view.rankOf(before.members[current->rank()].id) < 0) {
    throw std::invalid_argument("a member cannot exclude itself");
  }
  impose(std::move(view), before.charter.generation, patience, interrupt);
}

// No arbiter has chosen this view, so it gets a generation that only those share who have chosen
// the very same.
void World::impose(View view, uint64_t salt, Duration patience, const Interrupt& interrupt) {
  Writer out;
  view.write(out.put(salt));
  std::memcpy(&view.charter.generation, sha256(out.take()).data(), sizeof(uint64_t));

  const Subscription turn = exclusively(regrouping_);
  assembly_->enter(std::make_shared<const View>(view));
  if (const auto failure = tryEpoch(view, deadlineIn(patience), interrupt)) {
    throw RegroupError(concat("world ", quote(name_), " was not reconfigured: ", *failure));
  }
}

}  // namespace multiworld
