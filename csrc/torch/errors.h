#pragma once

#include <c10/util/Exception.h>

#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "include/multiworld/errors.h"

namespace multiworld {

// What a failed Work throws. Code that knows only torch sees a DistBackendError.
struct __attribute__((visibility("default"))) BrokenWorldError : mw::BrokenWorldError {
  explicit BrokenWorldError(BrokenWorld error)
      : mw::BrokenWorldError(error.what(), error.world, error.epoch, error.failure.ranks,
                             std::string(nameOf(error.failure.cause))),
        broken(std::move(error)) {}

  BrokenWorld broken;
};

// What a call fails with if it was begun in an epoch that this member has since replaced.
inline BrokenWorldError supersededError(const std::string& world, uint64_t epoch, int rank) {
  return BrokenWorldError(
      {world, epoch, {Cause::kLeft, {rank}, "this member has regrouped since"}});
}

// An operation may have written its result to memory that its tensor no longer uses.
struct ResultLost : std::runtime_error {
  ResultLost()
      : std::runtime_error(
            "a tensor was resized or moved to shared memory before the operation that writes it "
            "was waited for, so it may not hold the result") {}
};

// Work::wait(timeout) ran out. The operation goes on, and the world is unharmed.
struct __attribute__((visibility("default"))) WaitTimeout : c10::DistBackendError {
  explicit WaitTimeout(const std::string& message) : c10::DistBackendError(message, {}) {}
};

}  // namespace multiworld
