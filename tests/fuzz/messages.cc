// Targets for the parsers that need no socket. Each also runs the code that uses the parsed value.

#include <deque>

#include "base/text.h"
#include "base/timing.h"
#include "io/address.h"
#include "membership/gossip.h"
#include "membership/membership_node.h"
#include "rendezvous/dial_reports.h"
#include "store/world_record.h"
#include "target.h"
#include "world/world.h"

namespace multiworld::fuzz {
namespace {

using rendezvous::DialReport;
using store::WorldRecord;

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
      return Inputs{
          WorldRecord{WorldRecord::State::kForming, {.id = 1, .ip = "::1", .port = 2}}.encode(),
          WorldRecord{WorldRecord::State::kFormed, {}, view, 2}.encode(),
          DialReport{1, 2, "10.0.0.1", "No answer"}.encode()};
    },
    [](std::string_view input) {
      if (const auto record = WorldRecord::decode(input)) {
        MULTIWORLD_ASSERT(WorldRecord::decode(record->encode())->encode() == record->encode());
      }
      if (const auto report = DialReport::decode(input)) {
        MULTIWORLD_ASSERT(Address::parse(report->ip, 0) &&
                          report->why.find('\n') == std::string::npos);
      }
    });

// A world without peers parses the handles and then rejects them, so it never dials an address.
World& standaloneWorld() {
  static const auto world = World::createFake({.name = "w"});
  return *world;
}

const Target kHandles(
    "handles",
    [] { return Inputs{joined({standaloneWorld().handle(), standaloneWorld().handle()})}; },
    [](std::string_view input) {
      const auto pieces = piecesOf(input);
      try {
        standaloneWorld().reconfigure(1, {pieces.begin(), pieces.end()}, 1s);
        MULTIWORLD_ASSERT(false);
      } catch (const std::invalid_argument&) {
      }
    });

constexpr int kWorldSize = 11;

const Target kGossip(
    "gossip",
    [] {
      return Inputs{joined(
          {GossipState(0, kWorldSize).newStragglerQuery(4).encode(),
           GossipUpdate{.departed = {2}, .abstained = {2}, .pendingJoins = {{3, 1, 5, {4, 9}}}}
               .encode(),
           GossipUpdate{.activities = {{4, 1, 9}}, .excluded = {4}}.encode(),
           GossipUpdate{Failure{Cause::kSilent, {3}, "rank 3 has been silent"}}.encode()})};
    },
    [](std::string_view input) {
      GossipState gossip(1, kWorldSize);
      for (const std::string_view piece : piecesOf(input)) {
        try {
          gossip.merge(GossipUpdate::decode(piece, kWorldSize), 4);
        } catch (const ProtocolError&) {
          continue;
        }
        MULTIWORLD_ASSERT(gossip.waiting() >= 0 && gossip.stragglers().size() <= kWorldSize);
        // Forwarded gossip must be valid, or the watchers would close their connections.
        GossipUpdate::decode(gossip.takeUnsent().encode(), kWorldSize);
        GossipUpdate::decode(gossip.snapshot().encode(), kWorldSize);
      }
    });

// A node that has called regroup() in a world of three. Any id above 3 is a newcomer.
struct Caller : MembershipNode {
  Caller(MemberId id, Arbiter arbiter) : MembershipNode({.id = id}, 1s) {
    const auto view = std::make_shared<const View>(viewOfSize(3, arbiter));
    view->rankOf(id) >= 0 ? installView(view) : requestJoin(view);
    beginCall(Time(10s));
  }
};

// One seed per node: its index, then the messages that it receives while a newcomer is admitted.
Inputs messagesOfARegroup() {
  std::deque<Caller> callers;
  std::vector<Inputs> messages;
  for (MemberId id = 1; id <= 4; ++id) {
    callers.emplace_back(id, Arbiter::kMajority);
    messages.push_back({encode(static_cast<uint8_t>(id - 1))});
  }
  for (Time now; now < Time(2s); now += 100ms) {
    for (auto caller = callers.rbegin(); caller != callers.rend(); ++caller) {
      for (const auto& [to, message] : caller->step(now).messages) {
        messages[to.id - 1].push_back(message.encode());
        callers[to.id - 1].receive(message);
      }
    }
  }
  return {joined(messages[0]), joined(messages[1]), joined(messages[2]), joined(messages[3])};
}

const Target kMembership("membership", messagesOfARegroup, [](std::string_view input) {
  const unsigned who = input.empty() ? 0 : input[0] & 7;
  Caller caller(who % 4 + 1, who < 4 ? Arbiter::kMajority : Arbiter::kStore);
  Time now;
  const auto step = [&](Duration pause) {
    const MembershipNode::Actions actions = caller.step(now += pause);
    for (const auto& [to, message] : actions.messages) MembershipMessage::decode(message.encode());
    if (actions.storeProposal) caller.onStoreView(actions.storeProposal);
    caller.nextStep();
  };
  for (const std::string_view piece : piecesOf(input)) {
    try {
      caller.receive(MembershipMessage::decode(piece));
    } catch (const ProtocolError&) {
    }
    step(100ms);
  }
  for (int round = 0; round < 4; ++round) step(5s);
});

}  // namespace
}  // namespace multiworld::fuzz
