#include "torch/gpu.h"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "base/error.h"
#include "base/text.h"

namespace multiworld::gpu {
namespace {

c10::Device cuda(int device) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device)};
}

int imitatedDevice() {
  int device = 0;
  nccl::Cuda::get().cudaGetDevice(&device);
  return device;
}

Stream imitatedStream() {
  return {c10::Stream(c10::Stream::DEFAULT, c10::Device(c10::kCPU))};
}

}  // namespace

int deviceOf(const at::Tensor& tensor) {
  if (imitated && tensor.is_cpu()) return imitatedDevice();
  if (tensor.is_cuda()) return tensor.device().index();
  throw std::invalid_argument(
      concat("a world moves CPU and CUDA tensors, not ones on ", tensor.device()));
}

int deviceCount() {
  int count = 0;
  if (imitated) {
    nccl::Cuda::get().cudaGetDeviceCount(&count);
  } else if (c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    count = static_cast<uint8_t>(c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount());
  }
  return count;
}

std::vector<c10::Device> futureDevices(int device) {
  return imitated ? std::vector<c10::Device>() : std::vector{cuda(device)};
}

at::Tensor emptyPinned(c10::IntArrayRef sizes, at::ScalarType dtype) {
  return at::empty(sizes, at::TensorOptions(dtype).device(at::kCPU).pinned_memory(!imitated));
}

DeviceScope::DeviceScope(int device) {
  if (imitated) {
    imitatedBefore_ = imitatedDevice();
    nccl::Cuda::get().cudaSetDevice(device);
  } else {
    guard_.reset_device(cuda(device));
  }
}

DeviceScope::~DeviceScope() {
  if (imitatedBefore_) nccl::Cuda::get().cudaSetDevice(*imitatedBefore_);
}

Stream Stream::current(int device) {
  if (imitated) return imitatedStream();
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(cuda(device));
  return {stream, stream.native_handle()};
}

// The id of a stream that torch did not make is its address, as in getStreamFromExternal, which
// lives in a library that we do not link.
Stream Stream::adopt(int device, nccl::StreamHandle handle) {
  if (imitated) return imitatedStream();
  const c10::Stream stream(c10::Stream::UNSAFE, cuda(device),
                           reinterpret_cast<c10::StreamId>(handle));
  MULTIWORLD_ASSERT(stream.native_handle() == handle);
  return {stream, handle};
}

void Stream::waitFor(const Stream& other) const {
  if (torch == other.torch) return;
  c10::Event event(c10::kCUDA);
  event.record(other.torch);
  event.block(torch);
}

}  // namespace multiworld::gpu
