#pragma once

#include <string>

#include "membership/view.h"
#include "store/record_refresher.h"

namespace multiworld::control {

// Tells the user that a world has lost its store or its record, and what that means for the world.
// Each change is logged once, however often it is found.
class StoreLossLog {
 public:
  StoreLossLog(std::string world, std::string address, Arbiter arbiter)
      : world_(std::move(world)), address_(std::move(address)), arbiter_(arbiter) {}

  // Returns whether the state has changed.
  bool onState(store::RecordState state);

  // `why` is a clause that says why the record could not be put back.
  void onRestoreError(const std::string& why);

 private:
  const std::string world_;
  const std::string address_;
  const Arbiter arbiter_;
  store::RecordState state_ = store::RecordState::kPresent;
  std::string restoreError_;
};

}  // namespace multiworld::control
