#pragma once

#include <c10/util/Exception.h>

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

// Work::wait(timeout) ran out. The operation goes on, and the world is unharmed.
struct __attribute__((visibility("default"))) WaitTimeout : c10::DistBackendError {
  explicit WaitTimeout(const std::string& message) : c10::DistBackendError(message, {}) {}
};

}  // namespace multiworld
