#pragma once

#include <condition_variable>
#include <unordered_map>

#include "io/event_loop.h"

namespace multiworld::net {

// Closes the TCP links of a member that has left, without losing what it sent. A plain close would
// reset the connection, and drop the data still queued, as soon as the peer sent anything.
// Guarded by the loop's lock.
class GracefulCloser {
 public:
  explicit GracefulCloser(EventLoop& loop) : loop_(loop) {}

  void close(Fd socket);

  // Waits until all is delivered or `deadline` passes.
  void await(EventLoop::Lock& lock, Time deadline);

 private:
  struct Entry {
    Fd socket;
    Time deadline;
    Subscription timer;
  };

  void check(int fd);

  EventLoop& loop_;
  std::unordered_map<int, Entry> entries_;
  std::condition_variable emptied_;
};

}  // namespace multiworld::net
