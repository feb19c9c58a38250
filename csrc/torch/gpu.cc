#include "torch/gpu.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "base/error.h"
#include "base/text.h"

namespace multiworld::gpu {

int deviceOf(const at::Tensor& tensor) {
  if (tensor.is_cuda()) return tensor.device().index();
  throw std::invalid_argument(
      concat("a world moves CPU and CUDA tensors, not ones on ", tensor.device()));
}

int deviceCount() {
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return 0;
  return static_cast<uint8_t>(c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount());
}

Stream Stream::current(int device) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(cuda(device));
  return {stream, stream.native_handle()};
}

// Torch uses an external stream's address as its id. This reimplements getStreamFromExternal(),
// which is in a CUDA library of torch that we do not link.
Stream Stream::fromExternal(int device, StreamHandle handle) {
  const c10::Stream stream(c10::Stream::UNSAFE, cuda(device),
                           reinterpret_cast<c10::StreamId>(handle));
  MULTIWORLD_ASSERT(stream.native_handle() == handle);
  return {stream, handle};
}

}  // namespace multiworld::gpu
