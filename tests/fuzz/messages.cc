// Parsers that need no socket, each with the code that acts on what it has read.

#include <deque>

#include "base/text.h"
#include "base/timing.h"
#include "store/world_record.h"
#include "io/address.h"
#include "membership/membership_node.h"
#include "membership/gossip.h"
#include "target.h"
#include "world/world.h"

namespace multiworld::fuzz {
namespace {

using store::Record;

const Target kAddress(
    "address", [] { return Inputs{"10.0.0.1", "::1", "::ffff:1.2.3.4", "fe80::1%1", "wörld\n"}; },
    [](std::string_view input) {
      const std::string text(input);
      const std::string shown = printable(text, 4 * text.size());
      MULTIWORLD_ASSERT(printable(shown, shown.size()) == shown);
      MULTIWORLD_ASSERT(joinHostPort(text, 1).find_first_of("\n\r\x1b") == std::string::npos);
      if (const auto address = Address::parse(text, 29500)) {
        MULTIWORLD_ASSERT(address->port() == 29500 && text.find('\0') == std::string::npos);
        MULTIWORLD_ASSERT(Address::parse(address->ip(), 29500)->bytes() == address->bytes());
      }
    });

const Target kRecord(
    "record",
    [] {
      const auto view = std::make_shared<const View>(viewOfSize(3));
      return Inputs{Record{Record::State::kForming, {.id = 1, .ip = "::1", .port = 2}}.encode(),
                    Record{Record::State::kFormed, {}, view, 2}.encode()};
    },
    [](std::string_view input) {
      if (const auto record = Record::decode(input)) {
        MULTIWORLD_ASSERT(Record::decode(record->encode())->encode() == record->encode());
      }
    });

// A world that is alone reads the handles and then refuses them, so it dials nobody.
World& loneWorld() {
  static const auto world = World::createAlone({.name = "w"});
  return *world;
}

const Target kHandles(
    "handles", [] { return Inputs{joined({loneWorld().handle(), loneWorld().handle()})}; },
    [](std::string_view input) {
      const auto pieces = piecesOf(input);
      try {
        loneWorld().reconfigure(1, {pieces.begin(), pieces.end()}, 1s);
        MULTIWORLD_ASSERT(false);
      } catch (const std::invalid_argument&) {
      }
    });

constexpr int kNewsSize = 11;

const Target kNews(
    "news",
    [] {
      return Inputs{
          joined({Ledger(0, kNewsSize).rollCallFor(4).encode(),
                  News{.departed = {2}, .abstained = {2}, .lobbies = {{3, 1, 5}}}.encode(),
                  News{Failure{Cause::kSilent, {3}, "rank 3 has been silent"}}.encode()})};
    },
    [](std::string_view input) {
      Ledger ledger(1, kNewsSize);
      for (const std::string_view piece : piecesOf(input)) {
        try {
          ledger.learn(News::decode(piece, kNewsSize), 4);
        } catch (const ProtocolError&) {
          continue;
        }
        MULTIWORLD_ASSERT(ledger.waiting() >= 0 && ledger.absent().size() <= kNewsSize);
        // What a member passes on must not make its watchers hang up.
        News::decode(ledger.takeUntold().encode(), kNewsSize);
        News::decode(ledger.everything().encode(), kNewsSize);
      }
    });

// Member `id` of three, or else a newcomer, who has called regroup().
struct Caller : Council {
  Caller(MemberId id, Arbiter arbiter) : Council({.id = id}, 1s) {
    const auto view = std::make_shared<const View>(viewOfSize(3, arbiter));
    view->rankOf(id) >= 0 ? seat(view) : apply(view);
    call(Time(10s));
  }
};

// What each of four gets while a newcomer is admitted. The first piece says who it is.
Inputs lettersOfARegroup() {
  std::deque<Caller> callers;
  std::vector<Inputs> letters;
  for (MemberId id = 1; id <= 4; ++id) {
    callers.emplace_back(id, Arbiter::kMajority);
    letters.push_back({encode(static_cast<uint8_t>(id - 1))});
  }
  for (Time now; now < Time(2s); now += 100ms) {
    for (auto caller = callers.rbegin(); caller != callers.rend(); ++caller) {
      for (const auto& [to, letter] : caller->step(now).letters) {
        letters[to.id - 1].push_back(letter.encode());
        callers[to.id - 1].receive(letter);
      }
    }
  }
  return {joined(letters[0]), joined(letters[1]), joined(letters[2]), joined(letters[3])};
}

const Target kLetters("letters", lettersOfARegroup, [](std::string_view input) {
  const unsigned who = input.empty() ? 0 : input[0] & 7;
  Caller caller(who % 4 + 1, who < 4 ? Arbiter::kMajority : Arbiter::kStore);
  Time now;
  const auto step = [&](Duration pause) {
    const Council::Actions actions = caller.step(now += pause);
    for (const auto& [to, letter] : actions.letters) Letter::decode(letter.encode());
    if (actions.forStore) caller.onStoreView(actions.forStore);
    caller.nextStep();
  };
  for (const std::string_view piece : piecesOf(input)) {
    try {
      caller.receive(Letter::decode(piece));
    } catch (const ProtocolError&) {
    }
    step(100ms);
  }
  for (int round = 0; round < 4; ++round) step(5s);
});

}  // namespace
}  // namespace multiworld::fuzz
