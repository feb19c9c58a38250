#pragma once

#include <c10/util/Exception.h>

#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "include/multiworld/errors.h"
#include "world/epoch.h"

namespace multiworld {

// The exception of a failed Work. Code that knows only torch can catch it as a DistBackendError.
struct __attribute__((visibility("default"))) BrokenWorldError : mw::BrokenWorldError {
  explicit BrokenWorldError(BrokenWorld error)
      : mw::BrokenWorldError(error.what(), error.world, error.epoch, error.failure.ranks,
                             std::string(nameOf(error.failure.cause))),
        broken(std::move(error)) {}

  BrokenWorld broken;
};

// The error of a call that began in an epoch which this member has since replaced.
inline BrokenWorldError supersededError(const std::string& world, const Epoch& epoch) {
  return BrokenWorldError({world,
                           epoch.view().epoch,
                           {Cause::kLeft, {epoch.rank()}, "this member has regrouped since"},
                           epoch.view().labelOf()});
}

inline void throwIfBroken(const Epoch& epoch) {
  if (const auto error = epoch.revokeError()) throw BrokenWorldError(*error);
}

// An operation may have written its result to memory that its tensor no longer uses.
struct ResultLost : std::runtime_error {
  ResultLost()
      : std::runtime_error(
            "a tensor was resized or moved to shared memory before the operation that writes it "
            "was waited for, so it may not hold the result") {}
};

// The timeout of Work::wait() has passed. The operation continues, and the world is not broken.
struct __attribute__((visibility("default"))) WaitTimeout : c10::DistBackendError {
  explicit WaitTimeout(const std::string& message) : c10::DistBackendError(message, {}) {}
};

}  // namespace multiworld
