#pragma once

// All that this backend asks of torch's CUDA side. It goes through c10's device-neutral guards, so
// that the same binary serves a torch without CUDA.

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>

#include <vector>

#include "nccl/api.h"

namespace multiworld::gpu {

// Throws std::invalid_argument for a tensor that is not on a CUDA device.
int deviceOf(const at::Tensor& tensor);

int deviceCount();

// What a c10 Future needs to know to order streams behind a result on `device`.
std::vector<c10::Device> futureDevices(int device);

// Host memory that a GPU can copy to and from directly.
at::Tensor emptyPinned(c10::IntArrayRef sizes, at::ScalarType dtype);

// Makes a device current, and later restores the previous one without making a context on it.
class DeviceScope {
 public:
  explicit DeviceScope(int device);

 private:
  c10::DeviceGuard guard_;
};

// One stream, under torch's name for it and under CUDA's.
struct Stream {
  static Stream current(int device);
  static Stream adopt(int device, nccl::StreamHandle handle);

  c10::Stream torch;
  nccl::StreamHandle handle = nullptr;
};

}  // namespace multiworld::gpu
