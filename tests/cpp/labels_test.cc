#include "base/labels.h"

#include <gtest/gtest.h>

#include <numeric>

#include "base/text.h"
#include "membership/view.h"

namespace multiworld {
namespace {

std::string labelOf(int rank) {
  return rank >= 0 && rank < 100 ? concat("m", rank) : "";
}

TEST(Labels, FollowTheTextInTheOrderOfTheirRanks) {
  EXPECT_EQ(withLabels("rank 2 exited", labelOf), "rank 2 exited [rank 2 is 'm2']");
  EXPECT_EQ(labelsFor("on rank 7, waiting for ranks 1, 7 and 30", labelOf),
            " [rank 7 is 'm7', rank 1 is 'm1', rank 30 is 'm30']");
  EXPECT_EQ(labelsFor("Ranks 1, 2 failed. Rank 0 did not", labelOf, "was"),
            " [rank 1 was 'm1', rank 2 was 'm2', rank 0 was 'm0']");
}

TEST(Labels, AreNotGivenToOtherNumbersOrToUnknownRanks) {
  for (const char* text : {"", "rank", "rank ", "ranks ", "a crank 3", "local_rank 3", "rank 100",
                           "rank -1", "rank 99999999999999999999", "3 ranks, 4 tensors"}) {
    EXPECT_EQ(labelsFor(text, labelOf), "") << text;
  }
  EXPECT_EQ(labelsFor("rank 2, 1 joined", labelOf), " [rank 2 is 'm2']");

  std::vector<int> many(50);
  std::iota(many.begin(), many.end(), 0);
  EXPECT_TRUE(labelsFor(describeRanks(many), labelOf).ends_with(", rank 15 is 'm15']"));
}

TEST(Labels, OfAnotherWorldsMessageAreLeftAlone) {
  const std::string inner = "rank 0 needs rank 1 [rank 0 is 'rank 5', rank 1 is 'b']";
  EXPECT_EQ(labelsFor("in world 'other', " + inner, labelOf), "");
  EXPECT_EQ(labelsFor("rank 0 aborted it: " + inner, labelOf), " [rank 0 is 'm0']");
  EXPECT_EQ(labelsFor(withLabels("rank 0 needs rank 1", labelOf), labelOf), "");
}

TEST(Labels, OfAPeerAreRefusedUnlessTheyAreShortAndPrintable) {
  const auto roundTrip = [](const MemberInfo& info) {
    Writer out;
    info.write(out);
    const std::string bytes = out.take();
    Reader in(bytes);
    return MemberInfo::read(in);
  };
  const MemberInfo good{.label = std::string(kMaxLabelSize, 'x'), .hostName = "wörld", .pid = 7};
  EXPECT_EQ(roundTrip(good), good);
  for (const std::string& bad :
       {good.label + "x", std::string("a\nb"), std::string("\x1b[2J"), std::string("\xff"),
        std::string("\xc2\x9b"), std::string(1, '\0')}) {
    EXPECT_THROW(roundTrip({.label = bad}), ProtocolError);
    EXPECT_THROW(roundTrip({.hostName = bad}), ProtocolError);
  }
}

}  // namespace
}  // namespace multiworld
