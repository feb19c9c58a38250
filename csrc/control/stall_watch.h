#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "control/session.h"
#include "membership/stall_detector.h"

namespace multiworld::control {

// Runs a StallDetector for each of a member's epochs on the control thread, which goes on when the
// program hangs. A member that expires revokes the epoch and excludes itself from the next one.
//
// The caller holds the loop's lock, except for setPaused().
class StallWatch {
 public:
  struct Status {
    Session* session = nullptr;  // Null while the member is in no current epoch.
    bool isRegrouping = false;
  };

  StallWatch(ControlPlane& plane, std::function<Status()> status)
      : plane_(plane), status_(std::move(status)) {}

  // A second call replaces the limits.
  void start(StallLimits limits);
  void stop() { timer_ = {}; }

  // A paused member cannot expire, and nobody warns of it. A member starts out paused.
  void setPaused(bool isPaused) { isPaused_ = isPaused; }

  // Forgets the previous epoch.
  void onNewSession() { detector_ = {}; }

 private:
  void check();

  ControlPlane& plane_;
  const std::function<Status()> status_;
  std::atomic<bool> isPaused_ = true;
  StallLimits limits_;
  StallDetector detector_;
  std::optional<int64_t> step_;  // The program's training step at the previous check.
  Subscription timer_;
};

}  // namespace multiworld::control
