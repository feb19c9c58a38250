#pragma once

// The torch CUDA functionality that this backend uses. It goes through c10's device-neutral
// interfaces, so that the same binary works with a CPU-only torch.

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>

#include "engine/request.h"

namespace multiworld::gpu {

// Throws std::invalid_argument for a tensor that is not on a CUDA device.
int deviceOf(const at::Tensor& tensor);

int deviceCount();

// For a c10::DeviceGuard, which later restores the previous device without creating a context on
// it.
inline c10::Device cuda(int device) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device)};
}

// A CUDA stream, as both a c10::Stream and a cudaStream_t.
struct Stream {
  static Stream current(int device);
  static Stream fromExternal(int device, StreamHandle handle);

  c10::Stream torch;
  StreamHandle handle = nullptr;
};

}  // namespace multiworld::gpu
