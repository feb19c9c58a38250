// One suite for the links of every registered transport.

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/mman.h>

#include <random>

#include "control/link_connector.h"
#include "support.h"
#include "transport/copy.h"
#include "transport/p2p_endpoint.h"
#include "transport/shm/shm_transport.h"
#include "transport/shm/store_policy.h"

namespace multiworld::transport {
namespace {

// Passes the events of its socket to `link`. Returns whether there were any within `timeout` ms.
bool notify(Link& link, int16_t wanted, int timeout = 0) {
  pollfd watched{link.socket().get(), static_cast<int16_t>(wanted | POLLRDHUP), 0};
  if (poll(&watched, 1, timeout) <= 0) return false;
  link.onEvents(watched.revents);
  return true;
}

// Opens a link from rank 0 to rank 1, through the real handshake. Returns its ends by rank, which
// are null if it failed.
std::array<std::unique_ptr<Link>, 2> openLink(Transports ofDialer, Transports ofAcceptor) {
  control::ControlPlane& plane = Runtime::get().plane;
  const auto options = [] {
    return control::MemberOptions{
        .world = "w", .ip = "127.0.0.1", .heartbeatTimeout = testing::kTestTimeout};
  };
  control::LocalMember first(plane, options());
  control::LocalMember second(plane, options());
  View view{0, {first.info(), second.info()}};
  view.members.resize(64, second.info());  // A crowded host gets small rings, which wrap often.

  std::array<std::unique_ptr<Link>, 2> links;
  bool finished = false;
  std::condition_variable changed;
  const control::LinkConnector::Handlers handlers{
      [&](control::LinkEnd end) {
        if (end.socket) links.at(1 - end.peer) = end.makeLink(std::move(end.socket));
        finished = end.peer == 1;  // The dialer's end comes last.
        changed.notify_one();
      },
      [](const std::string& why) { ADD_FAILURE() << why; }, [](int, const std::string&) {}};
  auto lock = plane.loop.lock();
  control::LinkConnector dialer(first, view, 0, handlers, ofDialer);
  const control::LinkConnector acceptor(second, view, 1, handlers, ofAcceptor);
  dialer.open(1, control::Lane::kMessages);
  EXPECT_TRUE(changed.wait_for(lock, testing::kTestTimeout, [&] { return finished; }));
  return links;
}

TEST(Transports, TheFirstThatBothEndsHaveIsUsed) {
  for (Transports common = registry(); !common.empty(); common = common.subspan(1)) {
    for (const auto& link : openLink(registry(), common)) {
      ASSERT_NE(link, nullptr);
      EXPECT_EQ(link->kind(), common.front()->name());
    }
  }
  for (const auto& link : openLink(registry(), {})) EXPECT_EQ(link, nullptr);
}

class LinkTest : public ::testing::TestWithParam<const Transport*> {
 protected:
  void SetUp() override {
    auto links = openLink({&GetParam(), 1}, registry());
    near = std::move(links[0]);
    far = std::move(links[1]);
    ASSERT_TRUE(near && far);
  }

  std::unique_ptr<Link> near;
  std::unique_ptr<Link> far;
};

std::vector<std::byte> randomBytes(size_t size, std::mt19937& random) {
  std::vector<std::byte> bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

// One direction of a link, written and read in random sizes and by random methods.
struct Stream {
  Stream(Link& from, Link& to, std::mt19937& random) : from(from), to(to), random(random) {}

  Bytes randomPrefix(Bytes bytes) {
    return bytes.first(std::min<size_t>(bytes.size(), 1 + random() % (1U << random() % 19)));
  }

  void write() {
    if (done == head.size() + body.size()) {
      head = unsent.first(std::min<size_t>(random() % 50, unsent.size()));
      body = randomPrefix(unsent.subspan(head.size()));
      unsent = unsent.subspan(head.size() + body.size());
      zeroCopy = random() % 2 == 0;
      done = 0;
    }
    notify(from, POLLOUT);
    if (done < head.size() + body.size()) writeFramed(from, head, body, done, zeroCopy);
  }

  // A peek turns CMA off for good, so the first half of the stream uses only read().
  void read() {
    if (unread.empty()) return;
    notify(to, POLLIN);
    if (random() % 2 == 0 || unread.size() < kMaxElementSize || unread.size() > sent.size() / 2) {
      unread = unread.subspan(to.read(randomPrefix(unread)));
    } else if (const ConstBytes seen = to.peek(kMaxElementSize); !seen.empty()) {
      ASSERT_GE(seen.size(), kMaxElementSize);
      const Bytes piece = randomPrefix(unread.first(seen.size()));
      std::copy_n(seen.begin(), piece.size(), piece.begin());
      to.consume(piece.size());
      unread = unread.subspan(piece.size());
    }
  }

  Link& from;
  Link& to;
  std::mt19937& random;
  std::vector<std::byte> sent = randomBytes(4 * kMiB, random);
  std::vector<std::byte> received = std::vector<std::byte>(sent.size());
  Bytes unsent = sent;
  Bytes unread = received;
  Bytes head{};
  Bytes body{};
  size_t done = 0;
  bool zeroCopy = false;
};

// Both ways at once, so that the rings swap chunks.
TEST_P(LinkTest, CarriesStreamsInPiecesOfAnySize) {
  std::mt19937 random(1);
  Stream there(*near, *far, random);
  Stream back(*far, *near, random);
  for (const Time deadline = deadlineIn(testing::kTestTimeout);
       !there.unread.empty() || !back.unread.empty();) {
    ASSERT_LT(Clock::now(), deadline);
    Stream& stream = random() % 2 == 0 ? there : back;
    random() % 2 == 0 ? stream.write() : stream.read();
  }
  EXPECT_TRUE(there.received == there.sent);
  EXPECT_TRUE(back.received == back.sent);
}

using ShmLinkTest = LinkTest;

TEST_P(ShmLinkTest, ACmaTransferThatFailsHalfWayContinuesThroughTheRing) {
  std::mt19937 random(1);
  const std::vector<std::byte> sent = randomBytes(256 * kKiB, random);
  std::vector<std::byte> received(sent.size());
  void* const pages =
      mmap(nullptr, sent.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Bytes body(static_cast<std::byte*>(pages), sent.size());
  std::ranges::copy(sent, body.begin());

  size_t done = 0;
  writeFramed(*near, {}, body, done, true);
  ASSERT_EQ(done, 0U) << "CMA was not used";
  Bytes unread = received;
  unread = unread.subspan(far->read(unread.first(1001)));

  // The next read hits an unreadable page half way, and must be discarded as a whole.
  const Bytes closed = body.subspan(body.size() / 2);
  ASSERT_EQ(mprotect(closed.data(), closed.size(), PROT_NONE), 0);
  near->requestWakeup(false, true);
  EXPECT_EQ(far->read(unread), 0U);
  EXPECT_TRUE(unread.size() == sent.size() || notify(*near, POLLIN)) << "the sender was not woken";
  ASSERT_EQ(mprotect(closed.data(), closed.size(), PROT_READ), 0);

  for (int turn = 0; turn < 100 && !unread.empty(); ++turn) {
    if (done < body.size()) writeFramed(*near, {}, body, done, true);
    unread = unread.subspan(far->read(unread));
  }
  EXPECT_EQ(done, body.size());
  EXPECT_TRUE(received == sent);
  munmap(pages, sent.size());
}

// Two endpoints on the link, which make progress only when the test advances them.
class P2pTest : public LinkTest {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(LinkTest::SetUp());
    sender.attach(1, *near);
    receiver.attach(0, *far);
  }

  static MessagePtr post(P2pEndpoint& endpoint, bool outgoing, int tag, Bytes buffer) {
    auto message =
        std::make_shared<Message>(outgoing, outgoing ? 1 : 0, tag, DType::kUInt8, buffer);
    endpoint.post(message);
    return message;
  }

  void advance(P2pEndpoint& endpoint) {
    notify(&endpoint == &sender ? *near : *far, POLLIN | POLLOUT);
    endpoint.advance();
  }

  void finish(const MessagePtr& message) {
    for (const Time deadline = deadlineIn(testing::kTestTimeout); !message->done();) {
      ASSERT_LT(Clock::now(), deadline);
      advance(sender);
      advance(receiver);
    }
  }

  P2pEndpoint sender{0};
  P2pEndpoint receiver{1};
  std::mt19937 random{1};
  std::vector<std::byte> sent = randomBytes(kEagerLimit + 1, random);
  std::vector<std::byte> received = std::vector<std::byte>(sent.size());
};

TEST_P(P2pTest, AReceiveThatIsPostedFirstCostsNoRoundTrip) {
  for (const bool crosses : {false, true}) {
    const MessagePtr receive = post(receiver, false, 7, received);
    const uint64_t before = near->bytesRead();
    advance(receiver);
    const auto awaitEarlyCts = [&] {
      testing::eventually([&] { return advance(sender), near->bytesRead() > before; });
    };
    if (!crosses) awaitEarlyCts();
    const MessagePtr send = post(sender, true, 7, sent);
    finish(receive);
    EXPECT_TRUE(send->done());
    EXPECT_TRUE(received == sent);
    EXPECT_EQ(far->bytesWritten(), before + sizeof(Frame)) << "it sent more than the early CTS";
  }
}

TEST_P(P2pTest, AMessageSentOnAnEarlyCtsOutlastsItsCancelledReceive) {
  for (const size_t arrived : {size_t{0}, size_t{1}, sent.size()}) {
    ASSERT_TRUE(receiver.cancel(*post(receiver, false, 7, received)));
    std::ranges::fill(received, std::byte{});
    const uint64_t before = far->bytesRead();
    const MessagePtr send = post(sender, true, 7, sent);
    const size_t wanted = arrived > 0 ? 2 * sizeof(Frame) + arrived : sizeof(Frame);
    testing::eventually(
        [&] { return advance(sender), advance(receiver), far->bytesRead() >= before + wanted; });
    finish(post(receiver, false, 7, received));
    EXPECT_TRUE(received == sent);
  }
}

TEST_P(P2pTest, CancelledReceivesBufferOnlyOneMessage) {
  ASSERT_TRUE(receiver.cancel(*post(receiver, false, 1, received)));
  finish(post(sender, true, 1, sent));
  ASSERT_TRUE(receiver.cancel(*post(receiver, false, 2, received)));
  const MessagePtr second = post(sender, true, 2, sent);
  // If an early CTS had cleared `second`, its data would have gone out within these round trips.
  for (int trip = 0; trip < 2; ++trip) {
    int word = 0;
    post(sender, true, 3, bytesOf(word));
    finish(post(receiver, false, 3, bytesOf(word)));
    auto reply = std::make_shared<Message>(false, 1, 4, DType::kUInt8, bytesOf(word));
    receiver.post(std::make_shared<Message>(true, 0, 4, DType::kUInt8, bytesOf(word)));
    sender.post(reply);
    finish(reply);
  }
  EXPECT_FALSE(second->done());
  for (const int tag : {2, 1}) {
    std::ranges::fill(received, std::byte{});
    finish(post(receiver, false, tag, received));
    EXPECT_TRUE(received == sent);
  }
}

TEST_P(P2pTest, AnEarlyCtsDoesNotClearAnotherTag) {
  std::vector<std::byte> other = randomBytes(sent.size(), random);
  const MessagePtr receive = post(receiver, false, 7, received);
  const MessagePtr unwanted = post(sender, true, 8, other);
  post(sender, true, 7, sent);
  finish(receive);
  EXPECT_TRUE(received == sent);
  EXPECT_FALSE(unwanted->done());
  finish(post(receiver, false, 8, received));
  EXPECT_TRUE(received == other);
}

TEST_P(P2pTest, AReceiveAdoptsAMessageThatHasArrivedInPartOrInFull) {
  sent.resize(kEagerLimit);
  const std::vector<std::byte> untouched(sent.size());
  for (const size_t arrived : {size_t{0}, sent.size()}) {
    const uint64_t wanted = far->bytesRead() + sizeof(Frame) + arrived;
    post(sender, true, 7, sent);
    testing::eventually(
        [&] { return advance(sender), advance(receiver), far->bytesRead() >= wanted; });
    received = untouched;
    const auto receive = std::make_shared<Message>(false, 0, 7, DType::kUInt8, received);
    receive->mayAdopt = true;
    receiver.post(receive);
    finish(receive);
    ASSERT_NE(receive->adopted, nullptr);
    EXPECT_TRUE(std::ranges::equal(Bytes(receive->adopted.get(), sent.size()), sent));
    EXPECT_TRUE(received == untouched);
  }
}

TEST_P(ShmLinkTest, ACorkedLinkWakesASleeperWhenItIsUncorked) {
  uint64_t word = 42;
  far->requestWakeup(true, false);
  near->setCorked(true);
  EXPECT_EQ(near->write(bytesOf(word), {}), sizeof word);
  EXPECT_FALSE(notify(*far, POLLIN));
  near->setCorked(false);
  EXPECT_TRUE(notify(*far, POLLIN, 60000));
}

TEST_P(LinkTest, WakesASleeperAndDeliversWhatCameBeforeTheEnd) {
  uint64_t word = 42;
  far->requestWakeup(true, false);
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

TEST_P(LinkTest, AnInvalidFrameIsAFaultOfItsSender) {
  const Frame badFrames[] = {{.type = FrameType::kEager, .bytes = uint64_t{1} << 60},
                             {.type = FrameType::kData, .rtsId = 3},
                             {.type = FrameType::kCts, .rtsId = 3},
                             {.type = FrameType::kCredit, .bytes = 1},
                             {.type = FrameType::kRts, .rtsId = 3},
                             {.type = FrameType::kEarlyCts, .rtsId = 3},
                             {.type = FrameType{99}}};
  for (Frame frame : badFrames) {
    P2pEndpoint endpoint(1);
    endpoint.attach(0, *far);
    far->requestWakeup(true, false);
    near->write(bytesOf(frame), {});
    notify(*far, POLLIN, 60000);
    try {
      endpoint.advance();
      ADD_FAILURE() << "frame " << static_cast<int>(frame.type) << " was accepted";
    } catch (const Fault& fault) {
      EXPECT_EQ(fault.failure.ranks, std::vector{0});
    }
  }
}

const auto kNameOfTransport = [](const auto& test) { return std::string(test.param->name()); };
const ShmTransport kShm;

INSTANTIATE_TEST_SUITE_P(Every, LinkTest, ::testing::ValuesIn(registry().begin(), registry().end()),
                         kNameOfTransport);
INSTANTIATE_TEST_SUITE_P(Every, P2pTest, ::testing::ValuesIn(registry().begin(), registry().end()),
                         kNameOfTransport);
INSTANTIATE_TEST_SUITE_P(Only, ShmLinkTest, ::testing::Values(&kShm), kNameOfTransport);

TEST(MessageBuffer, IsAlignedAndHasRoomWhateverWasFreedBefore) {
  std::mt19937 random(1);
  std::vector<std::pair<MessageBuffer, size_t>> held(40);
  for (int turn = 0; turn < 1000; ++turn) {
    if (turn % 200 == 199) held = decltype(held)(held.size());  // More than can be kept.
    const size_t index = random() % held.size();
    auto& [buffer, size] = held[index];
    const auto mark = static_cast<std::byte>(index);
    if (size > 0) {
      ASSERT_EQ(buffer.get()[0], mark);
      ASSERT_EQ(buffer.get()[size - 1], mark);
    }
    size = random() % 18 * 64 * kKiB + random() % 2;
    buffer = allocateMessageBuffer(size);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % 64, 0U);
    std::fill_n(buffer.get(), size, mark);
  }
}

TEST(Ring, AnImpossiblePositionIsAFault) {
  RingHeader header{};
  std::array<std::byte, 128> pool{};
  header.writer.position = header.reader.position = 65;
  for (const auto role : {RingSide::Role::kReader, RingSide::Role::kWriter}) {
    EXPECT_THROW(RingSide(role, header, pool, 0, 1).next(1), Fault);
  }
}

TEST(Copy, IsExactAtEveryOffsetNearAPage) {
  std::mt19937 random(1);
  const std::vector<std::byte> source = randomBytes(5 * kKiB + 3, random);
  for (size_t distance = 8 * kKiB - 2; distance < 8 * kKiB + 40; ++distance) {
    std::vector<std::byte> memory(16 * kKiB);
    std::ranges::copy(source, memory.begin());
    std::vector<std::byte> expected = memory;
    std::ranges::copy(source, &expected[distance]);
    copyCached(&memory[distance], std::span(memory).first(source.size()), kMiB);
    ASSERT_TRUE(memory == expected) << distance;
  }
}

// Returns how many of 1,000 copies were non-temporal, given how long each kind takes.
int nonTemporalCopies(StorePolicy& policy, Duration cached, Duration nonTemporal) {
  int count = 0;
  for (int copy = 0; copy < 1000; ++copy) {
    const bool chosen = policy.nextIsNonTemporal();
    policy.onCopy(chosen, 32 * kKiB, chosen ? nonTemporal : cached);
    count += chosen ? 1 : 0;
  }
  return count;
}

TEST(StorePolicy, FollowsTheFasterKindOfStore) {
  using std::chrono::microseconds;
  StorePolicy policy;
  EXPECT_LT(nonTemporalCopies(policy, microseconds(1), microseconds(2)), 10);
  EXPECT_GT(nonTemporalCopies(policy, microseconds(6), microseconds(2)), 980);
  EXPECT_LT(nonTemporalCopies(policy, microseconds(1), microseconds(2)), 140);
  policy.onCopy(false, 32 * kKiB, std::chrono::seconds(1));  // The thread was preempted.
  EXPECT_LT(nonTemporalCopies(policy, microseconds(1), microseconds(2)), 10);
}

TEST(Copy, IsExactAtAnyAlignmentAndLength) {
  std::mt19937 random(1);
  const std::vector<std::byte> source = randomBytes(8 * kKiB, random);
  for (int trial = 0; trial < 500; ++trial) {
    const auto piece = std::span(source).subspan(random() % 64, random() % (1U << random() % 13));
    const size_t at = random() % 64;
    std::vector<std::byte> expected(source.size());
    std::vector<std::byte> copy(source.size());
    std::ranges::copy(piece, &expected[at]);
    copyToBuffer(&copy[at], piece, 2 * kCacheBypassBytes);
    ASSERT_TRUE(copy == expected) << trial;
  }
}

}  // namespace
}  // namespace multiworld::transport
