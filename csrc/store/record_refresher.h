#pragma once

#include <functional>
#include <map>
#include <string>

#include "io/event_loop.h"

namespace multiworld::store {

// Has worlds announce themselves again to a store that was lost and is back. Each period it asks
// one world per store, in turn, to check its record; if that was missing, it asks all the others.
// So the cost does not grow with worlds. Guarded by the loop's lock.
class RecordRefresher {
 public:
  // Publishes a world's record, and calls `onRestored` if it was missing. Returns false, and does
  // nothing, if that is another member's duty.
  using Announce = std::function<bool(std::function<void()> onRestored)>;

  explicit RecordRefresher(EventLoop& loop) : loop_(loop) {}

  Subscription add(const std::string& address, Announce announce);

 private:
  struct Round {
    std::map<uint64_t, Announce> worlds;
    uint64_t next = 0;
    Subscription timer;
  };

  void visit(const std::string& address);
  void restore(const std::string& address);

  EventLoop& loop_;
  std::map<std::string, Round> rounds_;
  uint64_t nextId_ = 0;
};

}  // namespace multiworld::store
