#include "io/poller.h"

#include <gtest/gtest.h>
#include <sys/epoll.h>

#include <thread>

namespace multiworld {
namespace {

TEST(Poller, TwoThreadsMayBeginToWatchOneDescriptor) {
  const Poller poller;
  const Poller watched;
  const auto watchAndForget = [&] {
    for (int turn = 0; turn < 20000; ++turn) {
      ASSERT_NO_THROW(poller.watch(watched.fd(), EPOLLIN, 1));
      poller.forget(watched.fd());
    }
  };
  const std::jthread other(watchAndForget);
  watchAndForget();
}

}  // namespace
}  // namespace multiworld
