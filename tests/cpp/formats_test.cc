// The bytes of the current wire protocol, and of the world record.
//
// A change to the wire is fine while net::kProtocolVersion is unreleased: update its pin. After a
// release it needs a new version. The bytes of a record never change, though its tail may grow.
// tests/formats pins the frames that have no encoder of their own.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>

#include "base/text.h"
#include "collectives/algorithms.h"
#include "membership/gossip.h"
#include "membership/message.h"
#include "net/control_connection.h"
#include "net/handshake.h"
#include "rendezvous/bootstrap_state.h"
#include "store/world_record.h"
#include "transport/message.h"
#include "transport/shm/shm_link.h"

namespace multiworld {
namespace {

using net::HandshakeStatus;
using store::WorldRecord;

std::string hex(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += concat(std::hex, byte >> 4, byte & 15);
  return text;
}

template <typename... Enums>
bool countFromZero(Enums... values) {
  int expected = 0;
  return ((static_cast<int>(values) == expected++) && ...);
}

const MemberInfo kFirst{0x11, 0x12, 0x13, "10.0.0.1", 0x1415, true, "job 0", "a", "h", 0x16};
const MemberInfo kSecond{0x21, 0x22, 0x23, "fd00::2", 0x2425, false, "", "b", "", 0x26};
const auto kSampleView = std::make_shared<const View>(
    View{7, {kFirst, kSecond}, {0x31, Arbiter::kMajority, 2, 9, true}});

TEST(Formats, EnumsKeepTheirNumbers) {
  {
    using enum net::Purpose;
    EXPECT_TRUE(countFromZero(kJoin, kWatch, kLink, kStatus));
  }
  {
    using enum HandshakeStatus;
    EXPECT_TRUE(countFromZero(kAccepted, kUnknown, kWrongSecret, kFormed, kSimultaneousDial,
                              kOfferRejected));
  }
  {
    using enum rendezvous::BootstrapFrame;
    EXPECT_TRUE(countFromZero(kJoinRequest, kMissingRanks, kView, kReject, kHeartbeat, kCheckPeers,
                              kPeersChecked, kUseHostName));
  }
  {
    using enum net::ControlFrame;
    EXPECT_TRUE(countFromZero(kWatch, kUnwatch, kMembership, kHeartbeat, kGossip, kGone));
  }
  {
    using enum MembershipMessage::Kind;
    EXPECT_TRUE(countFromZero(kCheckIn, kPromise, kAccepted, kPoll, kAck, kUnchanged, kRefused,
                              kPrepare, kAccept, kDecided, kViewRequest, kJoinRequest,
                              kConfirmRequest, kConfirmReply));
  }
  {
    using enum Cause;
    EXPECT_TRUE(countFromZero(kExited, kSilent, kLeft, kTimeout, kAborted, kMismatch, kNccl));
  }
  {
    using enum transport::FrameType;
    EXPECT_TRUE(countFromZero(kEager, kRts, kCts, kData, kCredit, kEarlyCts));
  }
  {
    using enum collectives::Kind;
    EXPECT_TRUE(countFromZero(kBarrier, kBroadcast, kAllReduce, kReduce, kAllGather, kGather,
                              kScatter, kReduceScatter, kAllToAll));
  }
  {
    using enum DType;
    EXPECT_TRUE(countFromZero(kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32,
                              kUInt64, kFloat16, kBFloat16, kFloat32, kFloat64, kComplex32,
                              kComplex64, kComplex128, kFloat8E4M3, kFloat8E5M2, kFloat8E4M3Fnuz,
                              kFloat8E5M2Fnuz, kOpaque));
  }
  {
    using enum Reduction;
    EXPECT_TRUE(countFromZero(kNone, kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor));
  }
  EXPECT_TRUE(countFromZero(Arbiter::kStore, Arbiter::kMajority));
}

TEST(Formats, BothEndsAssumeTheSameLimits) {
  EXPECT_EQ(transport::kLowestUserTag, INT_MIN + 64);
  EXPECT_EQ(transport::kEagerLimit, 1 << 20);
  EXPECT_EQ(transport::kCreditWindow, 4 << 20);
  EXPECT_EQ(transport::kMessageCharge, 256);
  EXPECT_EQ(transport::kMaxUnansweredRts, 65536);
  EXPECT_EQ(net::kAnyEpoch, UINT64_MAX);
}

TEST(Formats, Handshake) {
  constexpr size_t kNonce = 16;
  const std::string hello =
      net::encodeHello({net::Purpose::kLink, "w", 7, 0x11, 0x21, 1, 0x101000});
  const std::string fields = hello.substr(0, hello.size() - kNonce);
  EXPECT_EQ(hex(fields),
            "6d776c64020002010000007707000000000000001100000000000000210000000000000001001010"
            "00");
  const net::Hello read = net::decodeHello(hello);
  EXPECT_TRUE(net::encodeHello(read).starts_with(fields));
  EXPECT_EQ(hex(net::newChallenge().substr(0, 6)), "6d776c640200");
  EXPECT_EQ(hex(net::busyFrame()), "6d776c640200");
  EXPECT_EQ(hex(net::Transcript::refusal(HandshakeStatus::kUnknown)),
            "010000000000000000000000000000000000000000000000000000000000000000");

  const auto at = [](const std::string& ip) {
    return net::Transcript(net::keyFor("secret"), *Address::parse(ip, 0x1415), "hello",
                           "challenge");
  };
  EXPECT_EQ(hex(at("10.0.0.1").proof()),
            "3b855ddd7506a014c8821f224e126c2d4155e56dc82469270d84955055798e3f");
  EXPECT_EQ(hex(at("fd00::2").proof()),
            "4aa9af1563ad20108c27eef49a317b9db939bbfcccf5b625e2152838ffb9b4fb");
  EXPECT_EQ(hex(at("10.0.0.1").signStatus(HandshakeStatus::kSimultaneousDial)),
            "04f773030abab249aa9e585096201473c5ec55fba013bd64d7a734a5d1cf663e7a");
}

// Release 0.3.0 wrote these records, and reads the same bytes at the start of a later one.
constexpr std::string_view kFormingBody = "01000011000000000000000800000031302e302e302e311514";
constexpr std::string_view kFormedBody =
    "01000103000000310000000000000001020000000700000000000000020000001100000000000000"
    "120000000000000013000000000000000800000031302e302e302e31151401050000006a6f622030"
    "21000000000000002200000000000000230000000000000007000000666430303a3a322524000000"
    "0000";

const WorldRecord kFormed{WorldRecord::State::kFormed, {}, kSampleView, 3, {{kSecond, {9, 0x81}}}};

// Also checks that the record survives a round trip.
std::string hexOf(const WorldRecord& record) {
  const std::string bytes = record.encode();
  EXPECT_EQ(WorldRecord::decode(bytes).value().encode(), bytes);
  return hex(bytes);
}

TEST(Formats, Records) {
  EXPECT_EQ(store::recordKey("w"), "multiworld/world/w");
  EXPECT_EQ(hexOf({WorldRecord::State::kForming, kFirst}),
            concat(kFormingBody, "01000100000061010000006816000000"));
  EXPECT_EQ(
      hexOf(kFormed),
      concat(kFormedBody, "010000010000006101000000681600000001000000620000000026000000",
             "090000000101000000",  // max_size, keep_ranks and the number of spares.
             "21000000000000002200000000000000230000000000000007000000666430303a3a3225240000000000"
             "01000000620000000026000000090000008100000000000000"));
  EXPECT_EQ(hexOf({WorldRecord::State::kClosing, {.id = 0x11}}),
            "0100021100000000000000000000000000");
}

// Members get a view from the store or from each other, and must end up with the same.
TEST(Formats, ARecordHoldsAllOfAView) {
  EXPECT_EQ(*WorldRecord::decode(kFormed.encode()).value().view, *kSampleView);
}

TEST(Formats, ARecordOpensWithoutItsTailOrWithADamagedOne) {
  View unnamed = *kSampleView;
  unnamed.config.maxSize = 0;
  unnamed.config.keepRanks = false;
  for (MemberInfo& info : unnamed.members) {
    info.label = info.hostName = "";
    info.pid = 0;
  }
  const std::string bytes = kFormed.encode();
  const size_t bodySize = kFormedBody.size() / 2;
  EXPECT_FALSE(WorldRecord::decode(bytes.substr(0, bodySize - 1)));
  for (size_t size = bodySize; size < bytes.size(); ++size) {
    EXPECT_EQ(*WorldRecord::decode(bytes.substr(0, size)).value().view, unnamed) << size;
  }
  std::string withEscape = bytes;
  withEscape.at(bytes.find('a', bodySize)) = '\x1b';
  EXPECT_EQ(*WorldRecord::decode(withEscape).value().view, unnamed);

  const std::string forming = WorldRecord{WorldRecord::State::kForming, kFirst}.encode();
  EXPECT_EQ(WorldRecord::decode(forming.substr(0, kFormingBody.size() / 2)).value().root.port,
            0x1415);
}

TEST(Formats, AQueryChangesNothingThatAnotherReleaseReads) {
  const size_t bodySize = kFormedBody.size() / 2;
  const std::string bytes = kFormed.encode() + "a later field";
  std::string marked = bytes;
  marked.at(bodySize + 2) = 1;
  EXPECT_EQ(store::queriedRecord(bytes), marked);
  EXPECT_FALSE(store::isQueried(bytes));
  EXPECT_TRUE(store::isQueried(marked));
  EXPECT_EQ(WorldRecord::decode(marked).value().encode(), kFormed.encode());

  const std::string withoutTail = bytes.substr(0, bodySize);
  EXPECT_EQ(store::queriedRecord(withoutTail), withoutTail);
  EXPECT_FALSE(store::isQueried(withoutTail));
}

TEST(Formats, TheKnownFieldsOfALaterTailAreRead) {
  std::string bytes = kFormed.encode() + "a later field";
  ++bytes.at(kFormedBody.size() / 2);
  EXPECT_EQ(*WorldRecord::decode(bytes).value().view, *kSampleView);
}

TEST(Formats, MembershipMessages) {
  const MembershipMessage full{MembershipMessage::Kind::kPromise,
                               {0x41,
                                true,
                                false,
                                true,
                                std::chrono::seconds(2),
                                {1, 0},
                                {{kSecond, {9, 0x81}, Joiner::State::kSilent}}},
                               {0x51, 1},
                               {0x52, 2},
                               kSampleView,
                               {"why", true},
                               kFirst,
                               3,
                               0x31,
                               7,
                               0x53,
                               {8, 0x82},
                               true};
  EXPECT_EQ(hex(full.encode()),
            "01030000003100000000000000070000000000000003000000776879011100000000000000120000"
            "000000000013000000000000000800000031302e302e302e31151401050000006a6f622030010000"
            "00610100000068160000005100000000000000010000005200000000000000020000005300000000000000"
            "01080000008200000000000000"
            "41000000000000000100010094357700000000020000000100000000000000010000002100"
            "0000000000002200000000000000230000000000000007000000666430303a3a3225240000000000"
            "01000000620000000026000000"
            "09000000810000000000000002"
            "013100000000000000010200000007000000000000000200000011"
            "00000000000000120000000000000013000000000000000800000031302e302e302e311514010500"
            "00006a6f622030010000006101000000681600000021000000000000002200000000000000230000"
            "000000000007000000666430303a3a322524000000000001000000620000000026000000"
            "0900000001");
  EXPECT_EQ(MembershipMessage::decode(full.encode()).encode(), full.encode());
}

TEST(Formats, GossipUpdate) {
  const GossipUpdate full{Failure{Cause::kTimeout, {2, 8}, "late"},
                          {3},
                          StragglerQuery{0x61, {0x81, 0x01}},
                          {4, 5},
                          {{6, 0x71, 2, {9}}},
                          true};
  EXPECT_EQ(hex(full.encode()),
            "0103020000000200000008000000040000006c617465010100000003000000016100000000000000"
            "0200000081010200000004000000050000000100000006000000710000000000000002000000"
            "0100000009000000");
  EXPECT_EQ(GossipUpdate::decode(full.encode(), 9), full);
  EXPECT_EQ(hex(GossipUpdate{}.encode()), "0000000000000000000000000000");
}

TEST(Formats, SharedMemoryLayout) {
  using transport::CmaHeader;
  using transport::RingHeader;
  EXPECT_EQ(transport::kRingSlots, 16);
  EXPECT_EQ(offsetof(transport::RingCursor, asleep), 128);
  EXPECT_EQ(offsetof(RingHeader, reader), 256);
  EXPECT_EQ(offsetof(RingHeader, chunks), 512);
  EXPECT_EQ(sizeof(RingHeader), 640);
  EXPECT_EQ(offsetof(CmaHeader, end), 8);
  EXPECT_EQ(offsetof(CmaHeader, cookie), 16);
  EXPECT_EQ(offsetof(CmaHeader, cookieAddress), 24);
  EXPECT_EQ(offsetof(CmaHeader, taken), 128);
  EXPECT_EQ(offsetof(CmaHeader, refused), 136);
  EXPECT_EQ(sizeof(CmaHeader), 256);
}

std::string digestOf(std::string_view bytes) {
  return hex(encode(sha256(bytes))).substr(0, 16);
}

// Each end reads whole chunks before it writes, so chunks are traded between the two rings.
TEST(Formats, SharedMemoryAfterAnExchange) {
  constexpr size_t kSize = 4096 + 2 * 32768;
  const Fd file = SharedMemory::allocate(kSize);
  transport::ShmLink first(1, {}, SharedMemory::map(file, kSize), true);
  transport::ShmLink second(0, {}, SharedMemory::map(file, kSize), false);
  std::vector<std::byte> data(5000);
  for (size_t turn = 0; turn < 21; ++turn) {
    for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::byte>((i + turn) % 251);
    ASSERT_EQ((turn % 2 == 0 ? first : second).write({}, data), data.size());
    ASSERT_EQ((turn % 2 == 0 ? second : first).read(data), data.size());
  }
  const SharedMemory memory = SharedMemory::map(file, kSize);
  // Each direction's CmaHeader holds a random seal and an address, which differ from run to run.
  for (const size_t seal : {640 + 16, 896 + 640 + 16}) {
    std::ranges::fill(memory.bytes().subspan(seal, 16), std::byte{});
  }
  EXPECT_EQ(digestOf({reinterpret_cast<const char*>(memory.bytes().data()), kSize}),
            "c13f67b9e3a4208d");
}

// Adds the signature of a call, and the peer and size of each transfer in its schedule.
void traceSchedule(collectives::Call call, collectives::Team team, size_t bytes, Writer& out) {
  using enum collectives::Kind;
  static std::vector<std::byte> memory(32 * kMiB);
  const auto blocks = [&](size_t start) {
    const bool uneven = call.kind == kAllGather && bytes == 4096;
    std::vector<Bytes> list;
    for (int rank = 0; rank < team.size; ++rank) {
      list.emplace_back(&memory.at(start + rank * bytes), uneven ? 4 * rank : bytes);
    }
    return list;
  };
  const auto isAnyOf = [&](auto... kinds) { return ((call.kind == kinds) || ...); };
  if (isAnyOf(kAllReduce, kReduce, kReduceScatter)) call.reduction = Reduction::kSum;
  if (isAnyOf(kBroadcast, kReduce, kGather, kScatter)) call.root = 1;
  const bool isRoot = team.rank == call.root;
  if (isAnyOf(kReduceScatter, kAllToAll) || (isAnyOf(kScatter) && isRoot)) call.sent = blocks(0);
  if (isAnyOf(kAllGather, kAllToAll) || (isAnyOf(kGather) && isRoot)) {
    call.received = blocks(memory.size() / 2);
  }
  if (!isAnyOf(kBarrier, kAllToAll)) {
    call.own = call.received.empty() ? blocks(0)[team.rank] : call.received[team.rank];
  }

  const auto signature = collectives::Signature::of(call);
  out.put(std::string_view(reinterpret_cast<const char*>(&signature), sizeof signature));
  collectives::Schedule schedule = collectives::scheduleFor(call, team);
  while (const collectives::Step* step = schedule.next()) {
    for (const auto& send : step->sends) out.put('s', send.peer, send.data.size());
    for (const auto& receive : step->receives) out.put('r', receive.peer, receive.bytes);
  }
}

std::string schedulesOf(collectives::Kind kind) {
  Writer out;
  for (const int size : {2, 3, 4, 5, 8}) {
    for (int rank = 0; rank < size; ++rank) {
      for (size_t bytes = 4; bytes <= 2 * kMiB; bytes *= 2) {
        for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
          traceSchedule({kind, dtype}, {rank, size, false}, bytes, out);
          traceSchedule({kind, dtype}, {rank, size, true}, bytes, out);
        }
      }
    }
  }
  return digestOf(out.take());
}

// Ranks derive each other's messages from their own schedules, so these are part of the protocol.
TEST(Formats, Schedules) {
  using enum collectives::Kind;
  EXPECT_EQ(schedulesOf(kBarrier), "de70e80177e897f4");
  EXPECT_EQ(schedulesOf(kBroadcast), "79bacab71bcd84a4");
  EXPECT_EQ(schedulesOf(kAllReduce), "8f89b1daa09a57ef");
  EXPECT_EQ(schedulesOf(kReduce), "b0edc0a05eaa8a9e");
  EXPECT_EQ(schedulesOf(kAllGather), "1ae72600ff55d407");
  EXPECT_EQ(schedulesOf(kGather), "9f070d43fc814b66");
  EXPECT_EQ(schedulesOf(kScatter), "892f2167c081dbd3");
  EXPECT_EQ(schedulesOf(kReduceScatter), "3e0b5217e0376e89");
  EXPECT_EQ(schedulesOf(kAllToAll), "ca28771e99ddc0f5");
}

}  // namespace
}  // namespace multiworld
