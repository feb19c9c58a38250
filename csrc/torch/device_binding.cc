#include "torch/device_binding.h"

#include "nccl/polling.h"

namespace multiworld {
namespace {

bool isCapturingOn(int device) {
  return nccl::isCapturing(gpu::Stream::current(device).handle);
}

}  // namespace

std::optional<int> DeviceBinding::device() const {
  const int device = device_;
  return device >= 0 ? std::optional(device) : std::nullopt;
}

void DeviceBinding::bind(int device) {
  if (isFake_) return;
  if (device < 0 || (device != device_ && device >= gpu::deviceCount())) {
    throw std::invalid_argument(
        concat("cuda:", device, " does not exist: torch sees ", gpu::deviceCount(), " GPUs"));
  }
  int bound = -1;
  if (device_.compare_exchange_strong(bound, device) || bound == device) return;
  throw std::invalid_argument(concat(
      "world ", quote(world_.name()), " is bound to cuda:", bound, " and cannot use cuda:", device,
      ". A member uses one GPU per world: the one in device=, or else that of its first tensor"));
}

void DeviceBinding::connect(bool wait) {
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  if (options_.stagedThroughHost || device_ < 0) return;
  const c10::DeviceGuard onDevice(gpu::cuda(device_));
  const Operation& outcome = engineOf(*epoch)->connect(wait ? options_.connectTimeout : kForever);
  if (!wait) return;
  const auto isOver = [&] { return outcome.done() || epoch->status().ended(); };
  Deadline().await([&](Time until) { return nccl::pollUntil(until, isOver); });
  throwIfBroken(*epoch);
}

// At an epoch's first call, the current stream is made to wait for the previous epoch's aborted
// kernels, which may still write to tensors that the program is about to reuse.
std::shared_ptr<DeviceEngine> DeviceBinding::engineOf(Epoch& epoch) {
  std::shared_ptr<DeviceEngine> engine = epoch.startDeviceEngine(device_, options_.nccl);
  if (epoch.status().ended()) return engine;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<DeviceEngine> last = std::exchange(lastEngine_, engine).lock();
  lock.unlock();
  if (last == engine) return engine;
  StreamHandle stream = gpu::Stream::current(device_).handle;
  if (nccl::isCapturing(stream)) return engine;  // Starting a capture waits for the whole device.
  if (last) last->fenceAborted(stream);
  graphs_.onEpoch(epoch, stream);
  return engine;
}

Route DeviceBinding::routeFromGpu(c10::ArrayRef<at::Tensor> inputs,
                                  c10::ArrayRef<at::Tensor> outputs) {
  const at::Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  for (const auto tensors : {inputs, outputs}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.device() == first.device()) continue;
      throw std::invalid_argument(concat("the tensors of one operation must be on one device, not ",
                                         first.device(), " and ", tensor.device()));
    }
  }
  world_.epoch();  // Throws in a forked child, where CUDA cannot be used.
  bind(gpu::deviceOf(first));
  if (options_.stagedThroughHost) return Route::kStaged;
  const c10::DeviceGuard onDevice(gpu::cuda(device_));
  if (!options_.allowsGraphs && isCapturingOn(device_)) {
    throw std::invalid_argument(
        "a world's operations can be captured in a CUDA graph only with cuda_graphs=True or "
        "MULTIWORLD_CUDA_GRAPHS=1, because nothing checks a replay's result or deadline");
  }
  return Route::kDevice;
}

void DeviceBinding::reportUnnoticedFailure() {
  if (!options_.dropIn || device_ < 0) return;
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  const std::shared_ptr<DeviceEngine> engine = epoch->deviceEngine();
  if (!engine || epoch->wasAnyFailureReported() || !engine->hasLostResults()) return;
  const auto error = epoch->revokeError();
  if (!error) return;
  Failure failure = error->failure;
  failure.detail += ". The program has not noticed, and CUDA tensors that it used may hold garbage";
  throw BrokenWorldError(
      BrokenWorld(error->world, error->epoch, std::move(failure), epoch->view().labelOf()));
}

void DeviceBinding::awaitCurrentStream(const Epoch& epoch, const Deadline& deadline) {
  if (isCapturingOn(device_)) {
    throw std::invalid_argument(
        "a CUDA graph cannot capture barrier() or synchronize(), which wait on the host");
  }
  const nccl::Event drained = nccl::recordEvent(device_, gpu::Stream::current(device_).handle);
  const auto isOver = [&] { return epoch.status().ended() || nccl::isEventComplete(drained); };
  deadline.await([&](Time until) { return nccl::pollUntil(until, isOver); });
  graphs_.check(epoch);
}

}  // namespace multiworld
