#include "cuda/device.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "cuda/capture.h"
#include "cuda/knobs.h"
#include "cuda/stream.h"

namespace virtual_gpu {
namespace {

constexpr int kCudaVersion = 13000;
constexpr int kMajor = 9;
constexpr int kMultiprocessors = 132;

thread_local int current = 0;
thread_local Error lastError = kOk;
std::atomic<int> lockHolders[kMostDevices];

// As with CUDA, a child cannot use the devices if its parent had a context at the fork.
bool forkedTooLate = false;
const int forkHandler =
    pthread_atfork(nullptr, nullptr, [] { forkedTooLate = knobs.contexts != 0; });

int installedDevices() {
  const char* const count = std::getenv("VIRTUAL_GPU");
  return std::clamp(count != nullptr ? std::atoi(count) : 4, 0, kMostDevices);
}

std::vector<int> readVisibleDevices() {
  std::vector<int> devices;
  if (const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream text(visible);
    for (int device = 0; text >> device && device >= 0 && device < installedDevices();) {
      devices.push_back(device);
      text.ignore(1);
    }
  } else {
    for (int device = 0; device < installedDevices(); ++device) devices.push_back(device);
  }
  return devices;
}

// The list is fixed from the first context on.
std::vector<int> visibleDevices() {
  if (knobs.contexts == 0) return readVisibleDevices();
  static const auto& fixed = *new std::vector(readVisibleDevices());
  return fixed;
}

// The start of CUDA 13's cudaDeviceProp, with the fields that torch reads.
struct Properties {
  char name[256];
  char uuid[16];
  char luid[12];
  size_t totalGlobalMem, sharedMemPerBlock;
  int regsPerBlock, warpSize;
  size_t memPitch;
  int maxThreadsPerBlock, maxThreadsDim[3], maxGridSize[3];
  size_t totalConstMem;
  int major, minor;
  size_t textureAlignment, texturePitchAlignment;
  int multiProcessorCount, integrated, canMapHostMemory, textureAndSurfaceLimits[40];
  size_t surfaceAlignment;
  int concurrentKernels, eccEnabled, pciBusId, pciDeviceId, pciDomainId, tccDriver;
  int asyncEngineCount, unifiedAddressing, memoryBusWidth, l2CacheSize, persistingL2CacheMaxSize;
  int maxThreadsPerMultiProcessor, streamPrioritiesSupported;
};
constexpr size_t kSizeOfProperties = 1008;

}  // namespace

Error fail(Error error) {
  if (error != kOk) lastError = error;
  return error;
}

Error stickyError() {
  const long failed = knobs.cuda_failed;
  return failed == 0 ? kOk : failed == kAssertion ? kAssertion : kIllegalAddress;
}

Error unsupported(const std::string& name) {
  complain(name + " is not imitated");
  return fail(kNotSupported);
}

int deviceCount() {
  return static_cast<int>(visibleDevices().size());
}

int currentDevice() {
  return current;
}

int physicalDevice(int device) {
  return visibleDevices().at(device);
}

std::string nameOf(int device) {
  return "cuda:" + std::to_string(device);
}

Error enter(int device, const char* call) {
  if (forkedTooLate) return kInitializationError;
  if (device < 0 || device >= kMostDevices) return kInvalidDevice;
  if (const long bit = 1L << device; (knobs.contexts & bit) == 0) {
    if (device >= deviceCount()) return kInvalidDevice;
    knobs.contexts |= bit;
    if ((knobs.own_devices & bit) == 0) {
      complain(call + (" made a context on " + nameOf(device)) + ", which this rank does not use");
    }
  }
  const auto unlocked = [device] {
    return lockHolders[device] == 0 && (knobs.context_locked == 0 || knobs.kernels == 0);
  };
  if (!unlocked()) {
    ++knobs.blocked_calls;
    changes.await(unlocked);
  }
  return kOk;
}

void awaitDevice(int device, bool locking) {
  lockHolders[device] += locking;
  awaitStreamsOf(device);
  lockHolders[device] -= locking;
  changes.notify();
}

extern "C" {

Error virtualGpuUnsupported(const char* name) {
  return unsupported(name);
}

const char* cudaGetErrorString(Error error) {
  switch (error) {
    case kOk: return "no error";
    case kInvalidValue: return "invalid argument";
    case kOutOfMemory: return "out of memory";
    case kInitializationError: return "initialization error";
    case kNoDevice: return "no CUDA-capable device is detected";
    case kInvalidDevice: return "invalid device ordinal";
    case kInvalidHandle: return "invalid resource handle";
    case kIllegalState: return "the operation is not allowed in the present state";
    case kNotReady: return "device not ready";
    case kIllegalAddress: return "an illegal memory access was encountered";
    case kAssertion: return "device-side assert triggered";
    case kNotSupported: return "the virtual GPU does not imitate this operation";
    case kCaptureUnsupported: return "operation not permitted when stream is capturing";
    case kCaptureInvalidated: return "operation failed due to a previous error during capture";
    case kCaptureMerge: return "the operation would merge two captures";
    case kCaptureUnmatched: return "the capture did not begin on this stream";
    case kCaptureUnjoined: return "capturing stream has unjoined work";
    case kCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case kCapturedEvent: return "the event was last recorded in a capturing stream";
    case kCaptureWrongThread: return "the capture began on another thread";
  }
  return "unknown error";
}

const char* cudaGetErrorName(Error error) {
  return cudaGetErrorString(error);
}

Error cudaGetLastError() {
  return std::exchange(lastError, kOk);
}

Error cudaPeekAtLastError() {
  return lastError;
}

Error cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return kOk;
}

Error cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

Error cudaGetDeviceCount(int* count) {
  *count = deviceCount();
  return fail(*count == 0 ? kNoDevice : kOk);
}

int nvmlDeviceGetCount_v2(int* count) {
  *count = installedDevices();
  return 0;
}

Error cudaGetDevice(int* device) {
  *device = current;
  return kOk;
}

// Since CUDA 12 this makes the context at once.
Error cudaSetDevice(int device) {
  VIRTUAL_GPU_TRY(enter(device, __func__));
  current = device;
  return kOk;
}

Error cudaDeviceSynchronize() {
  VIRTUAL_GPU_COUNT_CALL();
  VIRTUAL_GPU_TRY(enter(current, __func__));
  VIRTUAL_GPU_TRY(refuseIfCapturing(current));
  awaitDevice(current, knobs.synchronize_locks != 0);
  return fail(stickyError());
}

Error cudaGetDeviceProperties(Properties* properties, int device) {
  if (device < 0 || device >= deviceCount()) return fail(kInvalidDevice);
  std::memset(properties, 0, kSizeOfProperties);
  std::strcpy(properties->name, "Virtual GPU");
  properties->pciBusId = physicalDevice(device) + 1;
  std::memset(properties->uuid, properties->pciBusId, sizeof properties->uuid);
  properties->totalGlobalMem = kDeviceMemory;
  properties->sharedMemPerBlock = 48 << 10;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  std::ranges::fill(properties->maxThreadsDim, 1024);
  std::ranges::fill(properties->maxGridSize, 65535);
  properties->major = kMajor;
  properties->multiProcessorCount = kMultiprocessors;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->concurrentKernels = properties->unifiedAddressing = 1;
  properties->canMapHostMemory = properties->streamPrioritiesSupported = 1;
  return kOk;
}

// Every optional feature is absent.
Error cudaDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kMultiprocessorCount = 16;
  constexpr int kComputeCapabilityMajor = 75;
  *value = attribute == kMultiprocessorCount      ? kMultiprocessors
           : attribute == kComputeCapabilityMajor ? kMajor
                                                  : 0;
  return kOk;
}

Error cudaDeviceGetPCIBusId(char* text, int length, int device) {
  if (device < 0 || device >= deviceCount()) return fail(kInvalidDevice);
  std::snprintf(text, length, "0000:%02x:00.0", physicalDevice(device) + 1);
  return kOk;
}

// Without peer access, a kernel that touches another device's memory is always at fault.
Error cudaDeviceCanAccessPeer(int* possible, int /*device*/, int /*peer*/) {
  *possible = 0;
  return kOk;
}

}  // extern "C"

}  // namespace virtual_gpu
