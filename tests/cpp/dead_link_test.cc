#include <gtest/gtest.h>
#include <poll.h>
#include <sys/epoll.h>

#include <functional>

#include "support.h"
#include "transport/tcp/tcp_link.h"

namespace multiworld::transport {
namespace {

constexpr int kManyChecks = 100 * kChecksPerLinkTimeout;

// The number of checks until a link that was last heard in `status` is found dead, or kManyChecks.
// `change` runs before each check.
int checksUntilDead(TcpStatus status, const std::function<void(TcpStatus&, int check)>& change) {
  DeadLinkDetector detector;
  EXPECT_TRUE(detector.check(status));
  int checks = 1;
  for (; checks < kManyChecks; ++checks) {
    change(status, checks);
    if (!detector.check(status)) break;
  }
  return checks;
}

TEST(DeadLinkDetector, AnyKindOfUnansweredSegmentEndsALinkJustWithinTheTimeout) {
  const TcpStatus heard{.segmentsReceived = 7, .segmentsRetransmitted = UINT32_MAX};
  const std::function<void(TcpStatus&)> attempts[] = {
      [](TcpStatus& status) { ++status.unansweredProbes; },
      [](TcpStatus& status) { ++status.segmentsRetransmitted; },
      [](TcpStatus& status) { ++status.timeouts; }};
  for (const auto& attempt : attempts) {
    EXPECT_EQ(checksUntilDead(heard,
                              [&](TcpStatus& status, int check) {
                                if (check % 4 == 0) attempt(status);
                              }),
              kChecksPerLinkTimeout - 2);
  }
}

TEST(DeadLinkDetector, SilenceWithFewAttemptsIsNoDeath) {
  const TcpStatus heard{.segmentsReceived = 7, .segmentsRetransmitted = 50, .timeouts = 9};
  EXPECT_EQ(checksUntilDead(heard, [](TcpStatus& status, int) { status.unansweredProbes = 2; }),
            kManyChecks);
  EXPECT_EQ(checksUntilDead(heard,
                            [](TcpStatus& status, int) {
                              status.segmentsRetransmitted = 52;
                              status.timeouts = 11;
                            }),
            kManyChecks);
}

TEST(DeadLinkDetector, ALinkOnWhichAnythingArrivesLives) {
  EXPECT_EQ(checksUntilDead({.segmentsReceived = UINT32_MAX - 3},
                            [](TcpStatus& status, int check) {
                              ++status.segmentsRetransmitted;
                              if (check % (kChecksPerLinkTimeout - 2) == 0)
                                ++status.segmentsReceived;
                            }),
            kManyChecks);
}

// Heartbeats need 55% of the timeout to find a frozen member that holds up the gossip.
TEST(DeadLinkDetector, AResetLeavesTimeForGossipEvenAfterALongSilence) {
  for (const int resetAt : {1, 100}) {
    const int checks = checksUntilDead({.segmentsReceived = 7}, [&](TcpStatus& status, int check) {
      status.isAborted = check >= resetAt;
    });
    EXPECT_GT(checks - resetAt, kChecksPerLinkTimeout * 55 / 100 + 1);
    EXPECT_LT(checks - resetAt, kChecksPerLinkTimeout * 80 / 100);
  }
}

class FullWindowTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const Fd listener = listenOn(*Address::parse("127.0.0.1", 0));
    near.emplace(connectTo(Address::of(listener.get())));
    pollfd watched{listener.get(), POLLIN, 0};
    ASSERT_EQ(poll(&watched, 1, 60000), 1);
    far.emplace(acceptFrom(listener));
    for (TcpLink* link : {&*near, &*far}) ASSERT_TRUE(link->keepAlive(100s));
  }

  static bool fill(TcpLink& link) {
    const std::vector<std::byte> data(kMiB);
    return testing::eventually([&] {
      link.onEvents(EPOLLOUT);
      while (link.write({}, data) > 0) {
      }
      return tcpStatusOf(link.socket()).value().awaitsWindow;
    });
  }

  static std::optional<Duration> maxRetryDelay(const Fd& socket) {
    const auto delay = exchangeMaxRetryDelay(socket, kForever);
    if (delay) exchangeMaxRetryDelay(socket, *delay);
    return delay;
  }

  std::optional<TcpLink> near;
  std::optional<TcpLink> far;
};

TEST_F(FullWindowTest, WindowProbesAreHastenedOnlyWhileBothEndsMayBeBlocked) {
  const auto usual = maxRetryDelay(near->socket());
  if (!usual) GTEST_SKIP() << "this kernel lacks TCP_RTO_MAX_MS";
  ASSERT_TRUE(fill(*near));
  for (int check = 0; check < kManyChecks; ++check) ASSERT_TRUE(near->checkAlive());
  EXPECT_EQ(maxRetryDelay(near->socket()), usual);

  ASSERT_TRUE(fill(*far));
  EXPECT_TRUE(testing::eventually(
      [&] { return near->checkAlive() && maxRetryDelay(near->socket()) == Duration(10s); }));
  EXPECT_EQ(maxRetryDelay(near->releaseUnflushed()), usual);
}

}  // namespace
}  // namespace multiworld::transport
