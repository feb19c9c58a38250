#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "membership/failure_detector.h"
#include "membership/gossip.h"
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

// Passes news from `origin` to its watchers, and on, until nobody has anything to add.
void flood(std::vector<GossipState>& ledgers, const std::vector<bool>& gone, int origin,
           const std::vector<uint64_t>& called) {
  const int size = static_cast<int>(ledgers.size());
  std::vector<std::vector<int>> watchers(size);
  for (int rank = 0; rank < size; ++rank) {
    if (gone[rank]) continue;
    for (const int watched : neighboursOf(rank, gone)) watchers[watched].push_back(rank);
  }
  for (std::deque<int> tellers{origin}; !tellers.empty(); tellers.pop_front()) {
    const GossipUpdate update =
        GossipUpdate::decode(ledgers[tellers.front()].takeUnsent().encode(), size);
    for (const int watcher : watchers[tellers.front()]) {
      if (!ledgers[watcher].learn(update, called[watcher]).empty()) tellers.push_back(watcher);
    }
  }
}

std::vector<GossipState> ledgersFor(int size) {
  std::vector<GossipState> ledgers;
  for (int rank = 0; rank < size; ++rank) ledgers.emplace_back(rank, size);
  return ledgers;
}

TEST(GossipState, AFailureReachesAllWhoRemainHoweverManyHaveGone) {
  std::mt19937 chance(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int size = 2 + static_cast<int>(chance() % 100);
    std::vector<bool> gone(size);
    for (int rank = 1; rank < size; ++rank) gone[rank] = chance() % 10 < trial % 10U;
    auto ledgers = ledgersFor(size);
    const Failure first{Cause::kSilent, {1}, "first"};
    ledgers[0].learn({first}, 0);
    flood(ledgers, gone, 0, std::vector<uint64_t>(size));
    for (int rank = 0; rank < size; ++rank) {
      if (gone[rank]) continue;
      EXPECT_TRUE(ledgers[rank].learn({Failure{Cause::kExited, {0}, "second"}}, 0).empty());
      EXPECT_EQ(ledgers[rank].everything().failure, first);
    }
  }
}

TEST(GossipState, ARollCallFindsThoseWhoHaveNotCalled) {
  auto ledgers = ledgersFor(50);
  std::vector<uint64_t> called(50, 7);
  called[3] = called[41] = 6;
  called[9] = 12;
  ledgers[20].learn(ledgers[20].stragglerQueryFor(7), 7);
  flood(ledgers, std::vector<bool>(50), 20, called);
  EXPECT_EQ(ledgers[20].absent(), (std::vector{3, 41}));
}

TEST(GossipState, RefusesNewsOfRanksOutsideTheWorld) {
  EXPECT_THROW(GossipUpdate::decode(GossipUpdate{.departed = {4}}.encode(), 4), ProtocolError);
  EXPECT_THROW(GossipUpdate::decode(GossipState(0, 100).stragglerQueryFor(1).encode(), 4),
               ProtocolError);
}

// When a detector that last heard at `start` first reports `timeout` of silence.
Time accusation(FailureDetector& detector, Time now, Duration timeout) {
  while (detector.check(now) < timeout) now = detector.nextCheck();
  return now;
}

TEST(FailureDetector, AccusesOneBeatAfterTheTimeout) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.require(5s, start);
  detector.check(start);
  detector.heard(start + 123ms);
  EXPECT_EQ(accusation(detector, start + 500ms, 5s), start + 123ms + 5500ms);
}

TEST(FailureDetector, DoesNotCountItsOwnPause) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.require(5s, start);
  detector.check(start);
  EXPECT_EQ(accusation(detector, start + 60s, 5s), start + 65s);
}

TEST(FailureDetector, AShorterTimeoutDoesNotApplyToThePast) {
  const Time start{1000s};
  FailureDetector detector(start);
  detector.require(100s, start);
  detector.check(start);
  detector.require(1s, start + 9s);
  EXPECT_EQ(accusation(detector, start + 9s, 1s), start + 10100ms);
}

}  // namespace
}  // namespace multiworld
