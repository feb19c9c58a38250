#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <span>

#include "io/fd.h"

namespace multiworld {

// An epoll set that any thread can wake. fd() is readable whenever wait() would return at once, so
// one poller can watch another.
class Poller {
 public:
  using Events = std::array<epoll_event, 64>;

  Poller();

  int fd() const { return epoll_.get(); }

  // Adds `fd`, or changes how it is watched. Its events carry `token` in data.u64.
  void watch(int fd, uint32_t events, uint64_t token) const;
  void forget(int fd) const;

  // Ends the current wait(), or the next one if none is in progress.
  void wake() const;

  // Waits up to `milliseconds`, or forever if that is -1. Returns the ready events, in `buffer`.
  std::span<epoll_event> wait(Events& buffer, int milliseconds) const;

 private:
  Fd epoll_;
  Fd wakeFd_;
};

}  // namespace multiworld
