#include <gtest/gtest.h>
#include <poll.h>

#include <future>

#include "net/dialer.h"
#include "io/socket.h"
#include "support.h"

namespace multiworld::net {
namespace {

using testing::runWorld;

Verdict verdictOn(const Card& card, const Hello& hello, const std::string& secret) {
  EventLoop& loop = Runtime::get().plane.loop;
  std::promise<Verdict> verdict;
  auto lock = loop.lock();
  const Dial dial(loop, Address::parse(card.ip, card.port), hello, keyFor(secret),
                  [&](Dial::Result result) { verdict.set_value(result.verdict); });
  lock.unlock();
  const Verdict result = verdict.get_future().get();
  lock.lock();
  return result;
}

TEST(Handshake, ChecksTheSecretTheWorldAndTheMembers) {
  runWorld({.name = "w", .secret = "right"}, [](World& world) {
    const Card card = world.epoch()->view().members[0];
    const Hello watch{Purpose::kWatch, "w", 0, 1, card.id};
    EXPECT_EQ(verdictOn(card, watch, "right"), Verdict::kAccepted);
    EXPECT_EQ(verdictOn(card, watch, "wrong"), Verdict::kWrongSecret);
    EXPECT_EQ(verdictOn(card, {Purpose::kWatch, "other", 0, 1, card.id}, "right"),
              Verdict::kUnknown);
    EXPECT_EQ(verdictOn(card, {Purpose::kWatch, "w", 0, 1, card.id + 1}, "right"),
              Verdict::kUnknown);
    EXPECT_EQ(verdictOn(card, {Purpose::kLink, "w", 0, 1, card.id}, "right"), Verdict::kUnknown);
    EXPECT_EQ(verdictOn(card, {Purpose::kJoin, "w", 0, 1, card.id}, "right"), Verdict::kFormed);
    EXPECT_FALSE(world.epoch()->fate().ended());
  });
}

TEST(Handshake, RefusesALinkOfAnEpochThatIsOver) {
  const auto seat = std::make_shared<Seat>(
      Runtime::get().plane, SeatOptions{.world = "w", .ip = "127.0.0.1", .heartbeatTimeout = 5s});
  const Epoch current(Runtime::get(), seat, {5, {seat->card()}}, {});
  EXPECT_EQ(verdictOn(seat->card(), {Purpose::kLink, "w", 4, 1, seat->card().id}, ""),
            Verdict::kUnknown);
}

TEST(Handshake, NeitherProofCanBeReplayedRelayedOrForged) {
  const std::string hello = net::encodeHello({});
  const std::string challenge = net::newChallenge();
  const Address door = *Address::parse("127.0.0.1", 1);
  const Transcript first(keyFor("s"), door, hello, challenge);
  const Transcript second(keyFor("s"), door, hello, net::newChallenge());
  const Transcript relayed(keyFor("s"), *Address::parse("127.0.0.1", 2), hello, challenge);
  EXPECT_FALSE(first.verify(relayed.proof()));
  EXPECT_TRUE(first.verify(first.proof()));
  EXPECT_FALSE(second.verify(first.proof()));
  EXPECT_EQ(second.readVerdict(first.signVerdict(Verdict::kAccepted)), Verdict::kWrongSecret);
  EXPECT_EQ(first.readVerdict(Transcript::refusal(Verdict::kAccepted)), Verdict::kWrongSecret);
}

TEST(Handshake, StrayBytesEndOnlyTheirOwnConnection) {
  runWorld({.name = "w"}, [](World& world) {
    const Card card = world.epoch()->view().members[0];
    for (const std::string& stray :
         {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(8, '\0'),
          encode(std::string("mwld\xff\xff")), encode(std::string("x"))}) {
      const Fd socket = connectTo(*Address::parse(card.ip, card.port));
      pollfd watched{socket.get(), POLLOUT, 0};
      poll(&watched, 1, 60000);
      sendSome(socket, std::array{std::as_bytes(std::span(stray))});
      std::array<std::byte, 64> reply{};
      EXPECT_TRUE(testing::eventually([&] { return !receiveSome(socket, reply); }));
    }
    EXPECT_FALSE(world.epoch()->fate().ended());
  });
}

}  // namespace
}  // namespace multiworld::net
