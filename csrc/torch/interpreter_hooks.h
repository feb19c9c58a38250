#pragma once

#include <exception>
#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace multiworld {

class World;

// What an interpreter above this layer adds to a backend. Set once, before the first.
struct InterpreterHooks {
  // Called on each thread that starts an operation or waits for one.
  void (*onCall)() = [] {};

  // Called now and then during a wait, and once more if the operation failed. It may throw.
  void (*interrupt)() = [] {};

  // Gives a future's error a form that keeps its type on the way through autograd.
  std::exception_ptr (*forFuture)(std::exception_ptr) = [](std::exception_ptr error) {
    return error;
  };

  // A call inside a batch has thrown. Torch's Python layer never closes such a batch, and would
  // queue every later all_reduce in it.
  void (*forgetBatch)(World&) = [](World&) {};

  // Runs `change`, which may start a new epoch, and brings the group's ranks up to date.
  void (*changeMembers)(World&, const std::function<void()>& change) =
      [](World&, const std::function<void()>& change) { change(); };

  // Runs `shrink`. The world goes on behind the backend that it returns, in a new group of torch's.
  using Shrink = std::function<c10::intrusive_ptr<c10d::Backend>()>;
  void (*handOver)(World&, const Shrink& shrink) = [](World&, const Shrink& shrink) { shrink(); };
};

inline InterpreterHooks interpreterHooks;

}  // namespace multiworld
