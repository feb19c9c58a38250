#pragma once

// All that this backend asks of torch's CUDA side. It goes through c10's device-neutral guards, so
// that the same binary serves a torch without CUDA.

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>

#include <optional>

#include "engine/request.h"

namespace multiworld::gpu {

// Throws std::invalid_argument for a tensor that is not on a CUDA device.
int deviceOf(const at::Tensor& tensor);

int deviceCount();

// Host memory that a GPU can copy to and from directly.
at::Tensor emptyPinned(c10::IntArrayRef sizes, at::ScalarType dtype);

// One stream, as torch identifies it and as CUDA does.
struct Stream {
  static Stream current(int device);
  static Stream adopt(int device, StreamHandle handle);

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
