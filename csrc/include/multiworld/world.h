#pragma once

// A world as C++ code sees it. There is no library to link: every call goes through the interface
// below to the one runtime that Python has loaded.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.h"

namespace mw {

// Any thread may use it, without the GIL. Compiled extensions depend on the order of the methods,
// so new ones go at the end.
class World {
 public:
  World() = default;
  World(World&&) = delete;
  virtual ~World() = default;

  virtual std::string name() const = 0;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual uint64_t epoch() const = 0;

  // Has every operation. Its ranks are always those of the world.
  virtual c10::intrusive_ptr<c10d::ProcessGroup> group() const = 0;

  // What broke this epoch, if anything has. It is set on an idle world too.
  virtual std::optional<BrokenWorldError> error() const = 0;

  // Breaks the world for every member, and waits for none of them.
  virtual void abort(const std::string& reason) = 0;
};

using WorldPtr = std::shared_ptr<World>;

}  // namespace mw
