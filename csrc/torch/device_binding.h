#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "torch/deadline.h"
#include "torch/gpu_options.h"
#include "torch/graph_guard.h"
#include "torch/staging.h"
#include "world/world.h"

namespace multiworld {

// The GPU that one backend uses. The binding outlasts epochs, while each epoch has its own
// DeviceEngine. Any thread may use it.
class DeviceBinding {
 public:
  DeviceBinding(World& world, GpuOptions options)
      : world_(world), options_(std::move(options)), isFake_(world.epoch()->isFake()) {}

  const GpuOptions& options() const { return options_; }
  GraphGuard& graphs() { return graphs_; }

  // Empty until a device is bound. A fake world never binds one.
  std::optional<int> device() const;

  // Throws std::invalid_argument if `device` does not exist, or if another one is bound already.
  void bind(int device);

  // Chooses how a call's tensors travel. The first CUDA tensor binds its device. Throws
  // std::invalid_argument.
  Route route(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs) {
    if (isFake_) return Route::kFake;
    const auto isHost = [](const at::Tensor& tensor) { return tensor.is_cpu(); };
    const bool host = std::ranges::all_of(inputs, isHost) && std::ranges::all_of(outputs, isHost);
    return host ? Route::kHost : routeFromGpu(inputs, outputs);
  }

  // Starts to connect this epoch's device engine, if a device is bound and the engine is needed.
  // With `wait` it returns when that has ended, and throws BrokenWorldError if the epoch broke. A
  // member that leaves meanwhile does not break the epoch, since the engine may never be used.
  void connect(bool wait);

  // For a drop-in group that is being destroyed. Throws BrokenWorldError if operations on CUDA
  // tensors have failed and the program has never been told.
  void reportUnnoticedFailure();

  // The next two need the bound device to be current.

  // Starts the epoch's engine if necessary.
  std::shared_ptr<DeviceEngine> engineOf(Epoch& epoch);

  // Waits on the host until the current stream has run its work so far, or until the epoch ends.
  void awaitCurrentStream(const Epoch& epoch, const Deadline& deadline);

 private:
  Route routeFromGpu(c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs);

  World& world_;
  const GpuOptions options_;
  const bool isFake_;
  std::atomic<int> device_ = -1;
  GraphGuard graphs_;

  std::mutex mutex_;                        // Guards lastEngine_.
  std::weak_ptr<DeviceEngine> lastEngine_;  // It stays alive until its teardown has ended.
};

}  // namespace multiworld
