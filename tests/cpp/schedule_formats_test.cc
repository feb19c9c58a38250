// Pins the two-level schedules, as formats_test.cc pins the flat ones. Ranks derive each other's
// messages from their own schedules, so these are part of the wire protocol.

#include <gtest/gtest.h>

#include <cstring>

#include "base/crypto.h"
#include "schedule_support.h"

namespace multiworld::testing {
namespace {

// The peer and size of each transfer, on every rank.
std::string transfersOf(const collectives::Call& shape, const Layout& layout, size_t block) {
  static std::vector<std::byte> memory(16 * kMiB);
  const collectives::Topology topology(layout);
  std::string text;
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    const collectives::Call call = callOn(Bytes(memory).first(block * layout.size()), shape, rank,
                                          std::vector(layout.size(), block));
    collectives::Schedule schedule = scheduleFor(call, teamIn(topology, rank, layout.size()));
    while (const collectives::Step* step = schedule.next()) {
      for (const auto& send : step->sends) text += concat("s", send.peer, ":", send.data.size());
      for (const auto& each : step->receives) text += concat("r", each.peer, ":", each.bytes);
    }
  }
  return text;
}

uint64_t twoLevelDigestOf(collectives::Kind kind) {
  std::string text;
  for (const Layout& layout : {Layout{0, 0, 0, 1}, Layout{0, 1, 1, 0, 1}, Layout{0, 1, 2, 3, 4}}) {
    for (const size_t block : {size_t{4}, 8 * kKiB, 9 * kKiB, 3 * kMiB}) {
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        text += transfersOf({kind, dtype, Reduction::kSum, 1}, layout, block);
      }
    }
  }
  uint64_t digest = 0;
  std::memcpy(&digest, sha256(text).data(), sizeof digest);
  return digest;
}

TEST(Formats, TwoLevelSchedules) {
  using enum collectives::Kind;
  EXPECT_EQ(twoLevelDigestOf(kBarrier), 4011286634259997112U);
  EXPECT_EQ(twoLevelDigestOf(kBroadcast), 17468227577871538958U);
  EXPECT_EQ(twoLevelDigestOf(kAllReduce), 10791358400455323363U);
  EXPECT_EQ(twoLevelDigestOf(kReduce), 2685352680293802457U);
  EXPECT_EQ(twoLevelDigestOf(kAllGather), 10516693881168942804U);
  EXPECT_EQ(twoLevelDigestOf(kReduceScatter), 9741161787579251535U);
}

}  // namespace
}  // namespace multiworld::testing
