#pragma once

#include <c10/util/Exception.h>

#include <exception>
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

// What an interpreter above this layer adds to a Work. Set once, before the first.
struct InterpreterHooks {
  // Called now and then during a wait, and once more if the operation failed. It may throw.
  void (*interrupt)() = [] {};

  // Gives a future's error a form that keeps its type on the way through autograd.
  std::exception_ptr (*forFuture)(std::exception_ptr) = [](std::exception_ptr error) {
    return error;
  };
};

inline InterpreterHooks interpreterHooks;

}  // namespace multiworld
