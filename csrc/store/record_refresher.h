#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "io/event_loop.h"

namespace multiworld::store {

// What a world has found in its store.
enum class RecordState : uint8_t {
  kPresent,
  kRestored,  // The record was missing, and has just been written again.
  kMissing,
  kTaken,  // The key holds something that this world must not overwrite.
  kUnreachable,
};

// Finds out that a store is lost or has restarted, for all the worlds of this process. In each
// period, one world per store checks its record, round-robin, so the steady cost does not grow with
// the number of worlds. If that world finds a change, the others check too. They do so one after
// another, because each check takes a thread. Guarded by the loop's lock.
class RecordRefresher {
 public:
  // `isNews` means that the world did not know of the state before.
  using Done = std::function<void(RecordState state, bool isNews)>;

  struct World {
    // Starts a check. Does nothing and returns false if another member keeps the record.
    std::function<bool(const Done&)> check;
    // Another world has found the store unreachable.
    std::function<void()> onUnreachable;
    // Whether the member that may have hosted the store has left the world.
    std::function<bool()> expectsLoss;
  };

  explicit RecordRefresher(EventLoop& loop) : loop_(loop) {}

  Subscription add(const std::string& address, World world);

  bool anyExpectsLoss(const std::string& address) const;

 private:
  struct Group {
    std::map<uint64_t, World> worlds;
    uint64_t next = 0;
    size_t urgent = 0;  // How many worlds are still to be asked without waiting for the period.
    Subscription timer;
  };

  void checkNext(const std::string& address);
  void onChecked(const std::string& address, RecordState state, bool isNews);

  EventLoop& loop_;
  std::map<std::string, Group> groups_;
  uint64_t nextId_ = 0;
};

}  // namespace multiworld::store
