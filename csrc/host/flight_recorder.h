#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/operation.h"

namespace multiworld::host {

// Counts the operations that a program has started in one epoch, on either engine, and keeps the
// last few. They are formatted only on request. Any thread may call any method, under any lock.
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

  // The last operations, oldest first, such as "barrier() as collective 7: failed". The engines do
  // not add calls made after the epoch ended, which would push out the ones that explain its end.
  std::vector<std::string> recent() const;

 private:
  struct Entry {
    std::shared_ptr<const Operation> operation;
    std::string (*describe)(const Operation&) = nullptr;
  };

  mutable std::mutex mutex_;  // Guards every member below.
  std::array<Entry, 16> entries_;
  uint64_t count_ = 0;
};

}  // namespace multiworld::host
