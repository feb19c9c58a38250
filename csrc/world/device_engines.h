#pragma once

#include <memory>

#include "control/session.h"
#include "engine/engine.h"
#include "host/engine.h"
#include "nccl/settings.h"

namespace multiworld {

// What a DeviceEngine is built from. It may send its own control messages through `host`.
struct DeviceContext {
  std::shared_ptr<control::Session> session;
  std::shared_ptr<host::Engine> host;
  int device = 0;
  nccl::Settings nccl;
};

// Creates the first registered engine that applies. Throws std::runtime_error if that engine cannot
// start.
std::shared_ptr<DeviceEngine> createDeviceEngine(const DeviceContext& context);

}  // namespace multiworld
