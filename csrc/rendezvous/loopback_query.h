#pragma once

// A newcomer cannot dial members that listen on another host's loopback, so it cannot tell whether
// their world lives. Before it takes the name, it asks through the store: it marks the record as
// queried, and a live world's periodic check writes the record again, without the mark.

#include <cstdint>
#include <optional>
#include <utility>

#include "base/timing.h"
#include "io/address.h"
#include "membership/view.h"

namespace multiworld::rendezvous {

class LoopbackQuery {
 public:
  enum class Result : uint8_t {
    kEnded,    // The world counts as ended.
    kSend,     // The caller must mark the record.
    kWaiting,  // A live world may yet answer.
    kAlive,
  };

  static bool isNeeded(const View& view, const MemberInfo& self) {
    const MemberInfo& first = view.members.front();
    if (first.label.empty()) return false;  // The record has no tail, and so cannot be marked.
    return isLoopback(first.ip) && !isLoopback(self.ip) && first.host != self.host;
  }

  // Takes each reading of a formed record.
  Result onRecord(uint64_t generation, bool isQueried, Duration heartbeatTimeout, Time now) {
    if (std::exchange(generation_, generation) != generation) deadline_.reset();
    if (!isQueried) return deadline_ ? Result::kAlive : Result::kSend;
    if (!deadline_) deadline_ = later(now + 2 * kRecordRefreshPeriod, heartbeatTimeout);
    return now < *deadline_ ? Result::kWaiting : Result::kEnded;
  }

 private:
  uint64_t generation_ = 0;
  std::optional<Time> deadline_;  // Set once the mark has been seen.
};

}  // namespace multiworld::rendezvous
