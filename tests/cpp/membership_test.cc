#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "membership/failure_detector.h"
#include "membership/gossip.h"
#include "membership/membership_node.h"
#include "membership/neighbours.h"

namespace multiworld {
namespace {

TEST(Neighbours, AreEveryoneInASmallWorldAndFewInALargeOne) {
  EXPECT_EQ(neighboursOf(2, std::vector<bool>(5)), (std::vector{0, 1, 3, 4}));
  EXPECT_EQ(neighboursOf(7, std::vector<bool>(1024)).size(), 19U);
  EXPECT_TRUE(neighboursOf(0, std::vector<bool>(1)).empty());
}

TEST(Neighbours, AreMutualWhileNobodyIsGone) {
  for (int size = 2; size < 70; ++size) {
    const std::vector<bool> gone(size);
    for (const int other : neighboursOf(1, gone)) {
      EXPECT_EQ(std::ranges::count(neighboursOf(other, gone), 1), 1);
    }
  }
}

// Forwards gossip from `origin` along the watches, until no member learns anything new.
void flood(std::vector<GossipState>& states, const std::vector<bool>& gone, int origin,
           const std::vector<uint64_t>& called) {
  const int size = static_cast<int>(states.size());
  std::vector<std::vector<int>> watchers(size);
  for (int rank = 0; rank < size; ++rank) {
    if (gone[rank]) continue;
    for (const int watched : neighboursOf(rank, gone)) watchers[watched].push_back(rank);
  }
  for (std::deque<int> senders{origin}; !senders.empty(); senders.pop_front()) {
    const GossipUpdate update =
        GossipUpdate::decode(states[senders.front()].takeUnsent().encode(), size);
    for (const int watcher : watchers[senders.front()]) {
      if (!states[watcher].merge(update, called[watcher]).empty()) senders.push_back(watcher);
    }
  }
}

std::vector<GossipState> statesFor(int size) {
  std::vector<GossipState> states;
  for (int rank = 0; rank < size; ++rank) states.emplace_back(rank, size);
  return states;
}

TEST(GossipState, AFailureReachesAllWhoRemainHoweverManyHaveGone) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int size = 2 + static_cast<int>(random() % 100);
    std::vector<bool> gone(size);
    for (int rank = 1; rank < size; ++rank) gone[rank] = random() % 10 < trial % 10U;
    auto states = statesFor(size);
    const Failure first{Cause::kSilent, {1}, "first"};
    states[0].merge({first}, 0);
    flood(states, gone, 0, std::vector<uint64_t>(size));
    for (int rank = 0; rank < size; ++rank) {
      if (gone[rank]) continue;
      EXPECT_TRUE(states[rank].merge({Failure{Cause::kExited, {0}, "second"}}, 0).empty());
      EXPECT_EQ(states[rank].snapshot().failure, first);
    }
  }
}

TEST(GossipState, AStragglerQueryFindsTheRanksThatHaveNotCalled) {
  auto states = statesFor(50);
  std::vector<uint64_t> called(50, 7);
  called[3] = called[41] = 6;
  called[9] = 12;
  states[20].merge(states[20].newStragglerQuery(7), 7);
  flood(states, std::vector<bool>(50), 20, called);
  EXPECT_EQ(states[20].stragglers(), (std::vector{3, 41}));
}

TEST(GossipState, RejectsRanksOutsideTheWorld) {
  EXPECT_THROW(GossipUpdate::decode(GossipUpdate{.departed = {4}}.encode(), 4), ProtocolError);
  EXPECT_THROW(GossipUpdate::decode(GossipState(0, 100).newStragglerQuery(1).encode(), 4),
               ProtocolError);
}

// The control loop batches events, so a loss can arrive before the first step in a new view.
TEST(MembershipNode, ANewcomerHasAContactEvenIfEveryMemberIsLostAtOnce) {
  MembershipNode node({.id = 2}, 1s);
  node.requestJoin(std::make_shared<const View>(View{0, {{.id = 1}}}));
  node.onLost(1, MemberState::kSilent);
  const MembershipNode::Actions actions = node.step(Time(1s));
  ASSERT_EQ(actions.messages.size(), 1U);
  EXPECT_EQ(actions.messages[0].first.id, 1U);
}

// Returns what rank 0 of two does after `kind` has come in answer to its request to confirm.
MembershipNode::Actions afterAnswer(MembershipMessage::Kind kind, uint64_t roundsLate) {
  MembershipNode node({.id = 1}, 1s);
  node.installView(std::make_shared<const View>(View{0, {{.id = 1}, {.id = 2}}}));
  node.onRecordMissing();
  const MembershipMessage request = node.step(Time(1s)).messages.at(0).second;
  EXPECT_EQ(request.kind, MembershipMessage::Kind::kConfirmRequest);
  node.receive({.kind = kind, .from = {.id = 2}, .rank = 1, .round = request.round - roundsLate});
  return node.step(Time(1100ms));
}

TEST(MembershipNode, OnlyAReplyToItsOwnRoundConfirmsALostRecord) {
  using enum MembershipMessage::Kind;
  EXPECT_TRUE(afterAnswer(kConfirmReply, 0).restoreRequest);
  EXPECT_FALSE(afterAnswer(kConfirmReply, 1).restoreRequest);
  EXPECT_FALSE(afterAnswer(kPromise, 0).restoreRequest);
}

// A restorer takes an abstention for a confirmation.
TEST(MembershipNode, AMemberCannotAbstainWhileTheStoreMayHoldItsProposal) {
  for (const bool mayBeStored : {false, true}) {
    MembershipNode node({.id = 1}, 1s);
    node.installView(std::make_shared<const View>(View{0, {{.id = 1}}}));
    node.receive({.kind = MembershipMessage::Kind::kJoinRequest, .from = {.id = 2}});
    node.step(Time(1s));
    EXPECT_TRUE(node.mayAbstain());
    node.beginCall(Time(9s));
    ASSERT_TRUE(node.step(Time(1s)).storeProposal);
    EXPECT_FALSE(node.mayAbstain());
    node.onStoreFailure(0, {{"it failed"}, mayBeStored});
    EXPECT_EQ(node.mayAbstain(), !mayBeStored);
  }
}

// Runs `detector` from `now`, and returns when it first reports `timeout` of silence.
Time detectionTime(FailureDetector& detector, Time now, Duration timeout) {
  while (detector.check(now) < timeout) now = detector.nextCheck();
  return now;
}

TEST(FailureDetector, FiresOneIntervalAfterTheTimeout) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.addTimeout(5s, start);
  detector.check(start);
  detector.onHeartbeat(start + 123ms);
  EXPECT_EQ(detectionTime(detector, start + 500ms, 5s), start + 123ms + 5500ms);
}

TEST(FailureDetector, DoesNotCountItsOwnPause) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.addTimeout(5s, start);
  detector.check(start);
  EXPECT_EQ(detectionTime(detector, start + 60s, 5s), start + 65s);
}

TEST(FailureDetector, ANewWatchNeedsACheckOnlyIfItsTimeoutIsShorterOrThePeerIsOverdue) {
  const Time start{1000s};
  FailureDetector detector(start);
  EXPECT_TRUE(detector.addTimeout(5s, start));
  EXPECT_FALSE(detector.addTimeout(5s, start));
  EXPECT_FALSE(detector.isOverdue(start + 500ms));
  EXPECT_LE(detector.check(start + 500ms), Duration::zero());
  EXPECT_TRUE(detector.isOverdue(start + 501ms));
  EXPECT_TRUE(detector.addTimeout(4s, start + 501ms));
}

TEST(FailureDetector, AShorterTimeoutDoesNotApplyToThePast) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.addTimeout(100s, start);
  detector.check(start);
  detector.addTimeout(1s, start + 9s);
  EXPECT_EQ(detectionTime(detector, start + 9s, 1s), start + 10100ms);
}

}  // namespace
}  // namespace multiworld
