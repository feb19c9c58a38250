#pragma once

#include <functional>
#include <map>
#include <string>

#include "io/event_loop.h"

namespace multiworld::store {

// Restores the records of this process's worlds after their store has restarted. In each period,
// one world per store checks its record, round-robin. Only if that record was missing do the others
// publish theirs, so the steady cost does not grow with the number of worlds. Guarded by the loop's
// lock.
class RecordRefresher {
 public:
  // Publishes a world's record, and calls `onRestored` if it was missing. Does nothing and returns
  // false if another member is responsible for the record.
  using Publish = std::function<bool(std::function<void()> onRestored)>;

  explicit RecordRefresher(EventLoop& loop) : loop_(loop) {}

  Subscription add(const std::string& address, Publish publish);

 private:
  struct Group {
    std::map<uint64_t, Publish> worlds;
    uint64_t next = 0;
    Subscription timer;
  };

  void checkNext(const std::string& address);
  void restoreAll(const std::string& address);

  EventLoop& loop_;
  std::map<std::string, Group> groups_;
  uint64_t nextId_ = 0;
};

}  // namespace multiworld::store
