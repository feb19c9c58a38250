// One suite for every kind of link.

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/epoll.h>

#include <random>

#include "io/socket.h"
#include "support.h"
#include "transport/mailbox.h"
#include "transport/shm_link.h"
#include "transport/tcp_link.h"

namespace multiworld::transport {
namespace {

constexpr size_t kSharedSize = 4 * kKiB + 2 * 64 * kKiB;

// Hands `link` the events of its socket. Returns whether there were any within `patience`.
bool notify(Link& link, int16_t wanted, int patience = 0) {
  pollfd watched{link.socket().get(), static_cast<int16_t>(wanted | POLLRDHUP), 0};
  if (poll(&watched, 1, patience) <= 0) return false;
  link.onEvents(watched.revents);
  return true;
}

class LinkTest : public ::testing::TestWithParam<std::string> {
 protected:
  LinkTest() {
    const bool tcp = GetParam() == "tcp";
    const Fd listener = listenOn(tcp ? *Address::parse("127.0.0.1", 0)
                                     : Address::abstract(concat("multiworld-test/", randomId())));
    Fd dialer = connectTo(Address::of(listener.get()));
    Fd acceptor;
    testing::eventually([&] { return static_cast<bool>(acceptor = acceptFrom(listener)); });
    if (tcp) {
      near = std::make_unique<TcpLink>(std::move(dialer));
      far = std::make_unique<TcpLink>(std::move(acceptor));
    } else {
      near = std::make_unique<ShmLink>(1, std::move(dialer), map(), true);
      far = std::make_unique<ShmLink>(0, std::move(acceptor), map(), false);
    }
  }

  SharedMemory map() const { return SharedMemory::map(file_, kSharedSize); }

  const Fd file_ = SharedMemory::allocate(kSharedSize);
  std::unique_ptr<Link> near;
  std::unique_ptr<Link> far;
};

TEST_P(LinkTest, CarriesAStreamHoweverItIsCut) {
  std::mt19937 chance(1);
  std::vector<std::byte> sent(8 * kMiB);
  for (std::byte& byte : sent) byte = static_cast<std::byte>(chance());
  std::vector<std::byte> received(sent.size());
  const auto some = [&](Bytes bytes) {
    return bytes.first(std::min<size_t>(bytes.size(), 1 + chance() % (1U << chance() % 18)));
  };

  Bytes unsent = sent;
  Bytes unread = received;
  for (const Time deadline = deadlineIn(testing::kPatience); !unread.empty();) {
    ASSERT_LT(Clock::now(), deadline);
    notify(*near, POLLOUT);
    notify(*far, POLLIN);
    const Bytes head = some(unsent);
    if (!head.empty())
      unsent = unsent.subspan(near->write(head, some(unsent.subspan(head.size()))));
    if (chance() % 2 == 0 || unread.size() < kLargestElement) {
      unread = unread.subspan(far->read(some(unread)));
    } else if (const ConstBytes seen = far->peek(kLargestElement); !seen.empty()) {
      ASSERT_GE(seen.size(), kLargestElement);
      const Bytes piece = some(unread.first(seen.size()));
      std::copy_n(seen.begin(), piece.size(), piece.begin());
      far->consume(piece.size());
      unread = unread.subspan(piece.size());
    }
  }
  EXPECT_TRUE(received == sent);
}

TEST_P(LinkTest, WakesASleeperAndDeliversWhatCameBeforeTheEnd) {
  uint64_t word = 42;
  far->expect(true, false);
  EXPECT_FALSE(notify(*far, POLLIN));
  EXPECT_EQ(near->write(bytesOf(word), {}), sizeof word);
  EXPECT_TRUE(notify(*far, POLLIN, 60000));

  near.reset();
  EXPECT_TRUE(notify(*far, 0, 60000));
  EXPECT_TRUE(far->writeEnded());
  uint64_t got = 0;
  EXPECT_EQ(far->read(bytesOf(got)), sizeof got);
  EXPECT_EQ(got, word);
  EXPECT_FALSE(far->readEnded());
  EXPECT_EQ(far->read(bytesOf(got)), 0U);
  EXPECT_TRUE(far->readEnded());
}

TEST_P(LinkTest, AFrameThatLiesIsAFaultOfItsSender) {
  const Frame lies[] = {{.type = FrameType::kEager, .bytes = uint64_t{1} << 60},
                        {.type = FrameType::kData, .offer = 3},
                        {.type = FrameType::kAccept, .offer = 3},
                        {.type = FrameType::kCredit, .bytes = 1},
                        {.type = FrameType{99}}};
  for (Frame lie : lies) {
    Mailbox mailbox(1);
    mailbox.attach(0, *far);
    far->expect(true, false);
    near->write(bytesOf(lie), {});
    notify(*far, POLLIN, 60000);
    try {
      mailbox.advance();
      ADD_FAILURE() << "frame " << static_cast<int>(lie.type) << " was believed";
    } catch (const Fault& fault) {
      EXPECT_EQ(fault.failure.ranks, std::vector{0});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Every, LinkTest, ::testing::Values("shm", "tcp"));

TEST(Ring, AnImpossiblePositionIsAFault) {
  RingHeader header{};
  std::array<std::byte, 64> data{};
  header.writer.position = header.reader.position = 65;
  EXPECT_THROW(RingSide::reader(header, data, 1).next(1), Fault);
  EXPECT_THROW(RingSide::writer(header, data, 1).next(1), Fault);
}

}  // namespace
}  // namespace multiworld::transport
