// Worlds that break, end and change while they are in use. Each buffer is freed as soon as its
// operation is done, so that a sanitizer reports any later access.

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <latch>

#include "base/log.h"
#include "support.h"

namespace multiworld::testing {
namespace {

// Hundreds of worlds break here on purpose. Any other warning is a failure.
class LifecycleTest : public OverEitherTransport {
 protected:
  LifecycleTest() {
    setLogSink([](LogLevel level, const std::string& line) {
      EXPECT_TRUE(level < LogLevel::kWarning || line.starts_with("world 'w' broke")) << line;
    });
  }
  ~LifecycleTest() override { setLogSink(nullptr); }
};

// Runs an all_reduce while sending a message around the ring, and returns the first failure. Each
// operation that succeeds must have produced the right values.
std::optional<Failure> communicate(const Epoch& epoch, size_t count) {
  const int size = epoch.size();
  std::vector<int> sums(count, 1);
  std::vector<int> sent(count, 7);
  std::vector<int> received(count);
  const auto send = post(epoch, true, (epoch.rank() + 1) % size, 0, bytesIn(sent));
  const auto receive = post(epoch, false, (epoch.rank() + size - 1) % size, 0, bytesIn(received));
  const std::array failures = {run(epoch, {collectives::Kind::kAllReduce, DType::kInt32,
                                           Reduction::kSum, -1, bytesIn(sums)}),
                               outcomeOf(epoch, receive), outcomeOf(epoch, send)};
  EXPECT_TRUE(failures[0] || sums == std::vector(count, size));
  EXPECT_TRUE(failures[1] || received == sent);
  return failures[0] ? failures[0] : failures[1] ? failures[1] : failures[2];
}

// Repeats communicate() until it fails. After a delay, another thread of rank 2 calls `act`.
Failure communicateUntilFailure(World& world, int trial, const std::function<void()>& act) {
  const auto epoch = world.epoch();
  const std::jthread actor([&] {
    std::this_thread::sleep_for(trial * trial * 100us);
    if (epoch->rank() == 2) act();
  });
  for (;;) {
    if (const auto failure = communicate(*epoch, std::array{4, 50000, 300000}[trial % 3]))
      return *failure;
  }
}

TEST_P(LifecycleTest, AnAbortAtAnyMomentEndsInAnErrorAndNeverInWrongData) {
  for (int trial = 0; trial < 24; ++trial) {
    runWorld(ofSize(4), [trial](World& world) {
      const auto callbacks = std::make_shared<std::atomic<int>>(0);
      world.onBroken([callbacks](const BrokenWorld&) { ++*callbacks; });
      EXPECT_EQ(communicateUntilFailure(world, trial, [&] { world.abort(""); }),
                (Failure{Cause::kAborted, {2}, "rank 2 aborted it"}));
      EXPECT_TRUE(eventually([&] { return *callbacks == 1; }));
    });
  }
}

// Otherwise the program could reuse a buffer that is still being sent to a peer that has not yet
// learned of the failure.
TEST_P(LifecycleTest, NothingIsPendingOnceTheProgramCanKnowOfABreak) {
  for (int trial = 0; trial < 10; ++trial) {
    std::latch posted(4);
    runWorld(ofSize(4), [&](World& world) {
      const auto epoch = world.epoch();
      int word = 0;
      const auto receive = post(*epoch, false, kAnySource, 0, bytesOf(word));
      const auto wasDone = std::make_shared<std::promise<bool>>();
      world.onBroken([=](const BrokenWorld&) { wasDone->set_value(receive->done()); });
      posted.arrive_and_wait();
      if (epoch->rank() == 0) world.abort("");
      while (!epoch->status().ended()) std::this_thread::yield();
      if (epoch->rank() == 1) epoch->revokeError();
      if (epoch->rank() == 2) post(*epoch, true, 0, 1, bytesOf(word));
      EXPECT_TRUE(epoch->rank() == 3 || receive->done());
      EXPECT_TRUE(wasDone->get_future().get());
    });
  }
}

TEST_P(LifecycleTest, ADestroyAtAnyMomentFailsWhatIsPending) {
  for (int trial = 0; trial < 18; ++trial) {
    std::latch failed(3);
    runWorld(ofSize(3), [&](World& world) {
      const Failure failure = communicateUntilFailure(world, trial, [&] { world.destroy(); });
      EXPECT_EQ(failure.cause, Cause::kLeft) << failure.detail;
      EXPECT_EQ(failure.ranks, std::vector{2}) << failure.detail;
      failed.arrive_and_wait();
    });
  }
}

TEST_P(LifecycleTest, MembersRegroupAfterEachBreak) {
  for (const Arbiter arbiter : {Arbiter::kStore, Arbiter::kMajority}) {
    Options options = ofSize(3);
    options.arbiter = arbiter;
    runWorld(options, [](World& world) {
      for (int trial = 0; trial < 6; ++trial) {
        EXPECT_EQ(communicateUntilFailure(world, trial, [&] { world.abort(""); }).cause,
                  Cause::kAborted);
        world.regroup(kTestTimeout);
      }
      EXPECT_EQ(world.epoch()->size(), 3);
      EXPECT_EQ(communicate(*world.epoch(), 1000), std::nullopt);
    });
  }
}

TEST_P(LifecycleTest, NewcomersAreAdmittedAndOthersLeave) {
  const auto store = std::make_shared<MemoryStore>();
  std::latch finished(5);
  const auto member = [&] {
    Options options = ofSize(2);
    options.rank = rendezvous::kAnyRank;
    const auto world = World::create(options, store);
    EXPECT_TRUE(eventually([&] {
      if (world->epoch()->size() < 5) world->regroup(kTestTimeout);
      return world->epoch()->size() == 5;
    }));
    EXPECT_EQ(communicate(*world->epoch(), 20000), std::nullopt);
    finished.arrive_and_wait();
    if (world->epoch()->rank() >= 2) {
      world->regroup(kTestTimeout);
      EXPECT_EQ(world->epoch()->size(), 3);
      EXPECT_EQ(communicate(*world->epoch(), 20000), std::nullopt);
    }
    world->destroy();
  };
  std::vector<std::jthread> members(5);
  for (std::jthread& thread : members) thread = std::jthread(member);
}

TEST_P(LifecycleTest, ADestroyEndsARegroupThatWaits) {
  std::latch over(2);
  runWorld(ofSize(2), [&](World& world) {
    if (world.epoch()->rank() == 0) {
      world.abort("");
      const std::jthread destroyer([&] {
        std::this_thread::sleep_for(5ms);
        world.destroy();
      });
      EXPECT_THROW(world.regroup(kTestTimeout), RegroupError);
    }
    over.arrive_and_wait();
  });
}

TEST_P(LifecycleTest, JoinsThatTimeOutLeaveTheNameFree) {
  const auto store = std::make_shared<MemoryStore>();
  for (int trial = 0; trial < 8; ++trial) {
    std::vector<std::jthread> members;
    for (int rank = 0; rank < 3; ++rank) {
      members.emplace_back([&store, trial, rank] {
        Options options = ofSize(4);
        options.rank = rank;
        options.joinTimeout = 1ms + (trial + rank) % 4 * 7ms;
        EXPECT_THROW(World::create(options, store), JoinError);
      });
    }
  }
  runWorld(
      ofSize(4), [](World& world) { EXPECT_EQ(communicate(*world.epoch(), 4), std::nullopt); },
      store);
}

TEST_P(LifecycleTest, AJoinThatRunsOutOfMemoryNamesTheLimit) {
  try {
    World::create(ofSize(2), std::make_shared<MemoryStore>(), [] { throw std::bad_alloc(); });
    FAIL();
  } catch (const JoinError& error) {
    EXPECT_NE(std::string(error.what()).find("`ulimit -v` is"), std::string::npos) << error.what();
  }
}

INSTANTIATE_TEST_SUITE_P(SharedMemory, LifecycleTest, ::testing::Bool());

}  // namespace
}  // namespace multiworld::testing
