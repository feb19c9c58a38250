#pragma once

#include <condition_variable>
#include <unordered_map>

#include "io/event_loop.h"

namespace multiworld::net {

// Closes the TCP links of a member that has left, once the data that it sent has been delivered.
// After a plain close(), any input from the peer would reset the connection and drop the data still
// queued. Guarded by the loop's lock.
class GracefulCloser {
 public:
  explicit GracefulCloser(EventLoop& loop) : loop_(loop) {}

  void close(Fd socket);

  // Waits until every socket has been closed, or until `deadline`.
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
