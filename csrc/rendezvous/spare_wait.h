#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <stdexcept>

#include "base/thread.h"
#include "control/membership_driver.h"
#include "rendezvous/record_watcher.h"

namespace multiworld::rendezvous {

// Ends the wait of a spare whose world is over. The message follows the world's name.
struct WorldEnded : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The wait of a spare for a place in its world. It has no deadline, and never founds a world: a new
// one would start the finished or failed job again from nothing.
//
// The members tell the spare of each new view, so it needs the store only once it has lost all of
// them. The record then shows whether the world has gone on with members that the spare does not
// know. Everything here needs the loop's lock.
class SpareWait {
 public:
  // `view` is the world's latest known one. The wait fails once the members have been silent for
  // `silenceTimeout`.
  SpareWait(control::LocalMember& localMember, control::MembershipDriver& membership,
            std::shared_ptr<store::Store> store, ViewPtr view, Duration silenceTimeout);
  SpareWait(SpareWait&&) = delete;
  ~SpareWait();

  // Returns the latest view after the admission, which may have evicted this member again. Throws
  // WorldEnded, or whatever `interrupt` throws. `lock` is held again in either case.
  ViewPtr run(EventLoop::Lock& lock, const Interrupt& interrupt);

 private:
  void follow(ViewPtr view);
  void checkWorld();
  void onReport(const RecordWatcher::Report& report);

  control::LocalMember& localMember_;
  control::MembershipDriver& membership_;
  const std::shared_ptr<store::Store> store_;
  const Duration silenceTimeout_;
  std::optional<RecordWatcher> watcher_;  // Set while no member answers.
  Time silentSince_;
  bool hasEnded_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::rendezvous
