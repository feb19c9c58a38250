#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/operation.h"

namespace multiworld::host {

// The operations that a program has started in one epoch, on either engine: how many, and the last
// few. They are put into words only when someone asks. Any thread may use it, under any lock.
class FlightRecorder {
 public:
  // `Kind` is an Operation with a describe().
  template <typename Kind>
  void add(const std::shared_ptr<Kind>& operation) {
    Entry entry{operation,
                [](const Operation& added) { return static_cast<const Kind&>(added).describe(); }};
    const std::lock_guard lock(mutex_);
    std::swap(entries_[count_++ % entries_.size()], entry);
  }

  uint64_t count() const;

  // Oldest first, such as "barrier() as collective 7: failed". Calls made after the epoch ended are
  // not among them, so that they cannot push out those that tell why.
  std::vector<std::string> recent() const;

 private:
  struct Entry {
    std::shared_ptr<const Operation> operation;
    std::string (*describe)(const Operation&) = nullptr;
  };

  mutable std::mutex mutex_;  // Guards the rest.
  std::array<Entry, 16> entries_;
  uint64_t count_ = 0;
};

}  // namespace multiworld::host
