#pragma once

// Devices, their contexts and CUDA's error codes.

#include <cstddef>
#include <string>

namespace virtual_gpu {

inline constexpr int kMostDevices = 16;
inline constexpr size_t kDeviceMemory = size_t{16} << 30;

// The values are those of cudaError_t.
enum Error : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInitializationError = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotReady = 600,
  kIllegalAddress = 700,
  kAssertion = 710,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureMerge = 902,
  kCaptureUnmatched = 903,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
  kCapturedEvent = 907,
  kCaptureWrongThread = 908,
};

// Keeps an error for cudaGetLastError, and returns it.
Error fail(Error error);

// Returns from the enclosing function unless `call` succeeds.
#define VIRTUAL_GPU_TRY(call) \
  if (const Error error = (call); error != kOk) return fail(error)

// The error that every wait and query returns once a kernel has failed.
Error stickyError();

// Reports a function or kernel that the virtual GPU lacks.
Error unsupported(const std::string& name);

int deviceCount();
int currentDevice();

// The device's number on the machine, whatever CUDA_VISIBLE_DEVICES says.
int physicalDevice(int device);

std::string nameOf(int device);

// Begins a call that needs the context of `device`. It makes that context if there is none, and
// blocks while another thread holds the context's lock.
Error enter(int device, const char* call);

// Waits for all work that has been launched on `device`, and may hold the lock meanwhile.
void awaitDevice(int device, bool locking);

}  // namespace virtual_gpu
