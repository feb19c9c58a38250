#include "control/store_loss_log.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace multiworld::control {

bool StoreLossLog::onState(store::RecordState state) {
  using enum store::RecordState;
  if (state == state_) return false;
  const bool wasPresent = std::exchange(state_, state == kRestored ? kPresent : state) == kPresent;
  const std::string subject = concat("world ", quote(world_));
  const std::string place = " at " + printable(address_);
  if (state == kUnreachable || (wasPresent && (state == kMissing || state == kRestored))) {
    logLine(LogLevel::kWarning,
            concat(subject, " lost its ", state == kUnreachable ? "store" : "record in the store",
                   place, ". ", describeEffect(state)));
  }
  if (state_ == kPresent) {
    restoreError_.clear();
    logLine(LogLevel::kInfo, concat(subject, " has its record in the store", place, " again"));
  }
  return true;
}

std::string StoreLossLog::describeEffect(store::RecordState state) const {
  const bool isArbiter = arbiter_ == Arbiter::kStore;
  const std::string effect = isArbiter ? "Its epoch runs on, but it cannot regroup or admit anyone"
                                       : "It runs on and can regroup, but nobody can join it";
  if (!canReconnect_ && state == store::RecordState::kUnreachable) {
    return effect +
           ". Torch's TCPStore object cannot connect to a store that restarts, so to outlast one, "
           "give the world the store's address instead";
  }
  return concat(effect,
                " until the store has its record again. The members put the record back into an "
                "empty store",
                isArbiter ? ", unless one of them dies first" : "");
}

void StoreLossLog::onRestoreError(const std::string& why) {
  if (std::exchange(restoreError_, why) == why) return;
  logLine(LogLevel::kWarning,
          concat("world ", quote(world_), " cannot put its record back into the store at ",
                 printable(address_), ", and so cannot regroup: ", why));
}

}  // namespace multiworld::control
