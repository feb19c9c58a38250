#pragma once

// The torch CUDA functionality that this backend uses. It goes through c10's device-neutral
// interfaces, so that the same binary works with a CPU-only torch.

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>

#include <optional>

#include "engine/request.h"

namespace multiworld::gpu {

// Throws std::invalid_argument for a tensor that is not on a CUDA device.
int deviceOf(const at::Tensor& tensor);

int deviceCount();

// Allocates an uninitialized tensor in pinned host memory.
at::Tensor emptyPinned(c10::IntArrayRef sizes, at::ScalarType dtype);

// A CUDA stream, as both a c10::Stream and a cudaStream_t.
struct Stream {
  static Stream current(int device);
  static Stream fromExternal(int device, StreamHandle handle);

  c10::Stream torch;
  StreamHandle handle = nullptr;
};

// Makes a device current, and later restores the previous one without creating a context on it.
class DeviceScope {
 public:
  explicit DeviceScope(int device);

  // Does nothing without a stream.
  explicit DeviceScope(const std::optional<Stream>& stream) {
    if (stream) guard_.reset_device(stream->torch.device());
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

}  // namespace multiworld::gpu
