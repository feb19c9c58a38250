#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <span>

#include "io/fd.h"

namespace multiworld {

// An epoll set that any thread can wake. It is readable whenever wait() would return at once, so
// one poller can watch another.
class Poller {
 public:
  using Events = std::array<epoll_event, 64>;

  Poller();

  int fd() const { return epoll_.get(); }

  // Adds `fd`, or changes how it is watched. Its events carry `token` in data.u64.
  void watch(int fd, uint32_t events, uint64_t token) const;
  void forget(int fd) const;

  // Ends a wait() that is under way, or else the next one.
  void wake() const;

  // The events that are ready within `milliseconds`, stored in `buffer`. -1 waits without limit.
  std::span<epoll_event> wait(Events& buffer, int milliseconds) const;

 private:
  Fd epoll_;
  Fd bell_;
};

}  // namespace multiworld
