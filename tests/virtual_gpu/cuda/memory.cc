// Device memory and pinned memory are both the host's.

#include "cuda/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "cuda/capture.h"
#include "cuda/knobs.h"
#include "cuda/races.h"

namespace virtual_gpu {
namespace {

// The values are those of cudaMemoryType.
enum Kind : int { kPageable, kPinned, kOnDevice };

struct Allocation {
  Kind kind = kPageable;
  int device = -2;
  size_t bytes = 0;
};

struct PointerAttributes {
  Kind kind;
  int device;
  const void* devicePointer;
  const void* hostPointer;
};

auto& allocations = *new std::map<const char*, Allocation>;
size_t used[kMostDevices];

// The caller holds `state`.
Allocation find(const void* data, size_t bytes) {
  const char* const begin = static_cast<const char*>(data);
  const auto next = allocations.upper_bound(begin);
  if (next == allocations.begin()) return {};
  const auto& [start, allocation] = *std::prev(next);
  return begin + bytes <= start + allocation.bytes ? allocation : Allocation{};
}

Kind kindOf(const void* data, size_t bytes) {
  const Lock lock(state);
  return find(data, bytes).kind;
}

Error allocate(void** data, size_t bytes, Kind kind, const char* call) {
  const int device = currentDevice();
  VIRTUAL_GPU_TRY(enter(device, call));
  const Lock lock(state);
  VIRTUAL_GPU_TRY(checkUnsafeCall());
  *data = nullptr;
  if (bytes == 0) return kOk;
  if (kind == kOnDevice && bytes > kDeviceMemory - used[device]) return fail(kOutOfMemory);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* const mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (mapped == MAP_FAILED) return fail(kOutOfMemory);
  allocations[static_cast<char*>(*data = mapped)] = {kind, device, bytes};
  if (kind == kOnDevice) used[device] += bytes;
  return kOk;
}

// Waits for every device that could still touch the memory.
Error release(void* data, Kind kind, bool unmaps, const char* call) {
  VIRTUAL_GPU_TRY(enter(currentDevice(), call));
  if (data == nullptr) return kOk;
  Lock lock(state);
  VIRTUAL_GPU_TRY(checkUnsafeCall());
  const auto entry = allocations.find(static_cast<char*>(data));
  if (entry == allocations.end() || entry->second.kind != kind) return fail(kInvalidValue);
  const Allocation allocation = entry->second;
  allocations.erase(entry);
  lock.unlock();
  for (int device = 0; device < kMostDevices; ++device) {
    const bool reaches =
        kind == kPinned ? knobs.contexts >> device & 1 : device == allocation.device;
    if (reaches) awaitDevice(device, knobs.free_locks != 0);
  }
  lock.lock();
  races().forget(data, allocation.bytes);
  if (kind == kOnDevice) used[allocation.device] -= allocation.bytes;
  if (unmaps) munmap(data, allocation.bytes);
  return kOk;
}

}  // namespace

Error checkAddresses(const Stream& stream, const Work& work) {
  for (const Access& access : work.accesses) {
    if (access.bytes == 0) continue;
    const Allocation allocation = find(access.data, access.bytes);
    if (allocation.kind == kPinned || allocation.device == stream.device) continue;
    complain("wrong device: " + (work.name + (" on " + nameOf(stream))) + " uses memory " +
             (allocation.kind == kOnDevice ? "of " + nameOf(allocation.device)
                                           : "that is neither a device's nor pinned"));
    return kIllegalAddress;
  }
  return kOk;
}

extern "C" {

Error cudaMalloc(void** data, size_t bytes) {
  VIRTUAL_GPU_COUNT_CALL();
  return allocate(data, bytes, kOnDevice, __func__);
}

Error cudaFree(void* data) {
  VIRTUAL_GPU_COUNT_CALL();
  return release(data, kOnDevice, true, __func__);
}

Error cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  VIRTUAL_GPU_COUNT_CALL();
  return allocate(data, bytes, kPinned, __func__);
}

Error cudaFreeHost(void* data) {
  VIRTUAL_GPU_COUNT_CALL();
  return release(data, kPinned, true, __func__);
}

Error cudaHostRegister(void* data, size_t bytes, unsigned /*flags*/) {
  VIRTUAL_GPU_TRY(enter(currentDevice(), __func__));
  if (bytes == 0) return fail(kInvalidValue);
  const Lock lock(state);
  allocations[static_cast<char*>(data)] = {kPinned, currentDevice(), bytes};
  return kOk;
}

Error cudaHostUnregister(void* data) {
  return release(data, kPinned, false, __func__);
}

Error cudaMemGetInfo(size_t* free, size_t* total) {
  VIRTUAL_GPU_TRY(enter(currentDevice(), __func__));
  const Lock lock(state);
  *total = kDeviceMemory;
  *free = kDeviceMemory - used[currentDevice()];
  return kOk;
}

Error cudaPointerGetAttributes(PointerAttributes* attributes, const void* data) {
  const Lock lock(state);
  const Allocation allocation = find(data, 1);
  *attributes = {allocation.kind, allocation.device, allocation.kind == kPageable ? nullptr : data,
                 allocation.kind == kOnDevice ? nullptr : data};
  return kOk;
}

// As in CUDA, pageable memory is read before the call returns, and written before it returns.
Error cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*direction*/, void* handle) {
  VIRTUAL_GPU_COUNT_CALL();
  Stream* const stream = streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(*stream, __func__));
  if (bytes == 0) return kOk;
  Work work{"a copy", [=] { std::memmove(to, from, bytes); }};
  if (kindOf(from, bytes) != kPageable) {
    work.accesses.push_back({from, bytes, false});
  } else {
    work.run = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    };
  }
  const bool blocks = kindOf(to, bytes) == kPageable;
  if (!blocks) work.accesses.push_back({to, bytes, true});
  VIRTUAL_GPU_TRY(launch(stream, std::move(work)));
  return blocks ? synchronize(*stream) : kOk;
}

Error cudaMemcpyPeerAsync(void* to, int /*device*/, const void* from, int /*device*/, size_t bytes,
                          void* handle) {
  return cudaMemcpyAsync(to, from, bytes, 0, handle);
}

Error cudaMemcpy(void* to, const void* from, size_t bytes, int direction) {
  VIRTUAL_GPU_TRY(cudaMemcpyAsync(to, from, bytes, direction, nullptr));
  return synchronize(*streamOf(nullptr, currentDevice()));
}

Error cudaMemsetAsync(void* data, int value, size_t bytes, void* handle) {
  const auto fill = [=] { std::memset(data, value, bytes); };
  return launch(streamOf(handle, currentDevice()), {__func__, fill, {{data, bytes, true}}, true});
}

Error cudaMemset(void* data, int value, size_t bytes) {
  return cudaMemsetAsync(data, value, bytes, nullptr);
}

}  // extern "C"

}  // namespace virtual_gpu
