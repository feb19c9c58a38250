#include <gtest/gtest.h>
#include <poll.h>

#include <future>

#include "io/socket.h"
#include "net/dialer.h"
#include "support.h"

namespace multiworld::net {
namespace {

using testing::runWorld;

HandshakeStatus handshake(const MemberInfo& info, const Hello& hello, const std::string& secret) {
  EventLoop& loop = Runtime::get().plane.loop;
  std::promise<HandshakeStatus> status;
  auto lock = loop.lock();
  const Dialer dialer(loop, Address::parse(info.ip, info.port), hello, keyFor(secret),
                      [&](Dialer::Result result) { status.set_value(result.status); });
  lock.unlock();
  const HandshakeStatus result = status.get_future().get();
  lock.lock();
  return result;
}

TEST(Handshake, ChecksTheSecretTheWorldAndTheMembers) {
  runWorld({.name = "w", .secret = "right"}, [](World& world) {
    const MemberInfo info = world.epoch()->view().members[0];
    const Hello watch{Purpose::kWatch, "w", 0, 1, info.id};
    EXPECT_EQ(handshake(info, watch, "right"), HandshakeStatus::kAccepted);
    EXPECT_EQ(handshake(info, watch, "wrong"), HandshakeStatus::kWrongSecret);
    EXPECT_EQ(handshake(info, {Purpose::kWatch, "other", 0, 1, info.id}, "right"),
              HandshakeStatus::kUnknown);
    EXPECT_EQ(handshake(info, {Purpose::kWatch, "w", 0, 1, info.id + 1}, "right"),
              HandshakeStatus::kUnknown);
    EXPECT_EQ(handshake(info, {Purpose::kLink, "w", 0, 1, info.id}, "right"),
              HandshakeStatus::kUnknown);
    EXPECT_EQ(handshake(info, {Purpose::kJoin, "w", 0, 1, info.id}, "right"),
              HandshakeStatus::kFormed);
    EXPECT_FALSE(world.epoch()->status().ended());
  });
}

TEST(Handshake, RefusesALinkOfAnEpochThatIsOver) {
  const auto localMember = std::make_shared<control::LocalMember>(
      Runtime::get().plane,
      control::MemberOptions{.world = "w", .ip = "127.0.0.1", .heartbeatTimeout = 5s});
  const Epoch current(Runtime::get(), localMember, {5, {localMember->info()}}, {});
  EXPECT_EQ(handshake(localMember->info(), {Purpose::kLink, "w", 4, 1, localMember->info().id}, ""),
            HandshakeStatus::kUnknown);
}

TEST(Handshake, NeitherProofCanBeReplayedRelayedOrForged) {
  const std::string hello = net::encodeHello({});
  const std::string challenge = net::newChallenge();
  const Address address = *Address::parse("127.0.0.1", 1);
  const Transcript first(keyFor("s"), address, hello, challenge);
  const Transcript second(keyFor("s"), address, hello, net::newChallenge());
  const Transcript relayed(keyFor("s"), *Address::parse("127.0.0.1", 2), hello, challenge);
  EXPECT_FALSE(first.verify(relayed.proof()));
  EXPECT_TRUE(first.verify(first.proof()));
  EXPECT_FALSE(second.verify(first.proof()));
  EXPECT_EQ(second.readStatus(first.signStatus(HandshakeStatus::kAccepted)),
            HandshakeStatus::kWrongSecret);
  EXPECT_EQ(first.readStatus(Transcript::refusal(HandshakeStatus::kAccepted)),
            HandshakeStatus::kWrongSecret);
}

TEST(Handshake, GarbageEndsOnlyItsOwnConnection) {
  runWorld({.name = "w"}, [](World& world) {
    const MemberInfo info = world.epoch()->view().members[0];
    for (const std::string& garbage :
         {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(8, '\0'),
          encode(std::string("mwld\xff\xff")), encode(std::string("x"))}) {
      const Fd socket = connectTo(*Address::parse(info.ip, info.port));
      pollfd watched{socket.get(), POLLOUT, 0};
      poll(&watched, 1, 60000);
      sendSome(socket, std::array{std::as_bytes(std::span(garbage))});
      std::array<std::byte, 64> reply{};
      EXPECT_TRUE(testing::eventually([&] { return !receiveSome(socket, reply); }));
    }
    EXPECT_FALSE(world.epoch()->status().ended());
  });
}

}  // namespace
}  // namespace multiworld::net
