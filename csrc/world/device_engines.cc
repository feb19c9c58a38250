#include "world/device_engines.h"

#include "nccl/engine.h"

namespace multiworld {
namespace {

using EnginePtr = std::shared_ptr<DeviceEngine>;

// The engines for GPU memory, in order of preference. A factory returns null to pass an epoch on to
// the next one. All members must choose alike, so a factory may decide only from the view.
constexpr EnginePtr (*kFactories[])(const DeviceContext&) = {
    [](auto& c) -> EnginePtr {
      return nccl::Engine::create({c.session, c.host, c.device, c.nccl});
    },
};

}  // namespace

EnginePtr createDeviceEngine(const DeviceContext& context) {
  for (const auto create : kFactories) {
    if (EnginePtr engine = create(context)) return engine;
  }
  throw std::runtime_error("no engine supports this world's GPUs");
}

}  // namespace multiworld
