#pragma once

#include <string>

#include "membership/view.h"
#include "store/record_refresher.h"

namespace multiworld::control {

// Tells the user that a world has lost its store or its record, and what that means for the world.
// Each change is logged once, however often it is found.
class StoreLossLog {
 public:
  StoreLossLog(std::string world, std::string address, Arbiter arbiter, bool canReconnect)
      : world_(std::move(world)),
        address_(std::move(address)),
        arbiter_(arbiter),
        canReconnect_(canReconnect) {}

  // Returns whether the state has changed.
  bool onState(store::RecordState state);

  // `why` is a clause that says why the record could not be put back.
  void onRestoreError(const std::string& why);

 private:
  std::string describeEffect(store::RecordState state) const;

  const std::string world_;
  const std::string address_;
  const Arbiter arbiter_;
  const bool canReconnect_;
  store::RecordState state_ = store::RecordState::kPresent;
  std::string restoreError_;
};

}  // namespace multiworld::control
