#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "base/operation.h"

namespace multiworld::host {

// Counts the operations that a program has started in one epoch, on either engine, and keeps the
// last few. They are formatted only on request. Any thread may call any method, under any lock.
class FlightRecorder {
 public:
  void add(OperationPtr operation) {
    const std::lock_guard lock(mutex_);
    entries_[count_++ % entries_.size()].swap(operation);
  }

  uint64_t count() const;

  // The last operations, oldest first, such as "barrier() as collective 7: failed". The engines do
  // not add calls made after the epoch ended, which would push out the ones that explain its end.
  std::vector<std::string> recent() const;

 private:
  mutable std::mutex mutex_;  // Guards every member below.
  std::array<OperationPtr, 16> entries_;
  uint64_t count_ = 0;
};

}  // namespace multiworld::host
