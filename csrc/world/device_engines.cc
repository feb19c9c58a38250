// To add an engine, implement DeviceEngine in a new folder of csrc/, as nccl/engine.h does. Give
// the folder a row before world/ in the table of layers in docs/architecture.md, which the test of
// includes reads. List the engine below, before NCCL's, which never declines. An engine must:
//
//   - Override Operation::at and transfer, and number a collective by Session::nextSequence.
//   - Call the Copier before and after each request's kernel.
//   - Report a failure by Session::revoke. Users see the cause "nccl" for any device engine.
//
// nccl/streams.h has streams and events, without linking CUDA. The backend refuses the reductions
// that NCCL lacks for every device engine, and host memory always goes to host::Engine.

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
