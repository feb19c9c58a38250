// The little that torch needs of the driver, of NVML and of compiled kernels.

#include <cxxabi.h>
#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <mutex>
#include <string_view>
#include <thread>

#include "cuda/knobs.h"
#include "cuda/work.h"

namespace virtual_gpu {
namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Configuration {
  Dim3 grid, block;
  size_t sharedMemory;
  void* stream;
};
thread_local Configuration configuration;

auto& kernelNames = *new std::deque<std::pair<const void*, const char*>>;

std::string nameOfKernel(const void* function) {
  for (const auto& [known, name] : kernelNames) {
    if (known != function) continue;
    const std::unique_ptr<char, void (*)(void*)> readable(
        abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
    return std::string(readable ? readable.get() : name).substr(0, 300);
  }
  return "without a name";
}

// Torch asks for many of the driver's functions that it never calls. Each gets a function of its
// own, so that a call can be reported by name.
constexpr size_t kMostMissing = 256;
auto& missingNames = *new std::array<std::string, kMostMissing>;

template <size_t... Index>
void* missingFunction(const char* name, std::index_sequence<Index...>) {
  static constexpr std::array kFunctions{+[] { return unsupported(missingNames[Index]); }...};
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (size_t i = 0; i < kMostMissing; ++i) {
    if (missingNames[i].empty()) missingNames[i] = name;
    if (missingNames[i] == name) return reinterpret_cast<void*>(kFunctions[i]);
  }
  return nullptr;
}

}  // namespace

extern "C" {

const char* cudaGetErrorString(Error error);
Error cudaDriverGetVersion(int* version);
Error cudaSetDevice(int device);

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** /*binary*/, const void* function, char* /*code*/,
                            const char* name) {
  kernelNames.emplace_back(function, name);
}

Error __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t sharedMemory, void* stream) {
  configuration = {grid, block, sharedMemory, stream};
  return kOk;
}

Error __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* sharedMemory, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *sharedMemory = configuration.sharedMemory;
  *stream = configuration.stream;
  return kOk;
}

Error __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return kOk;
}

// The only compiled kernel that runs is that of torch.cuda._sleep, at one cycle a nanosecond.
Error cudaLaunchKernel(const void* function, Dim3, Dim3, void** arguments, size_t, void* stream) {
  static std::atomic<const void*> sleepKernel = nullptr;
  if (function != sleepKernel) {
    const std::string name = nameOfKernel(function);
    if (name.find("::spin_kernel(") == std::string::npos) return unsupported("the kernel " + name);
    sleepKernel = function;
  }
  const std::chrono::nanoseconds duration(*static_cast<int64_t*>(arguments[0]));
  const auto sleep = [duration] { std::this_thread::sleep_for(duration); };
  return launch(streamOf(stream, currentDevice()), {"torch.cuda._sleep", sleep});
}

Error __cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments,
                         size_t sharedMemory, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, sharedMemory, stream);
}

Error cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                       unsigned long long /*flags*/, int* notFound) {
  // Torch does without the driver's log if these functions are absent.
  const bool absent = std::string_view(name).starts_with("cuLogs");
  *function = absent ? nullptr : dlsym(dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD), name);
  if (*function == nullptr && !absent) {
    *function = missingFunction(name, std::make_index_sequence<kMostMissing>());
  }
  if (notFound != nullptr) *notFound = *function == nullptr;
  return kOk;
}

Error cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                              int* notFound) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, notFound);
}

Error cuGetErrorString(Error error, const char** text) {
  *text = cudaGetErrorString(error);
  return kOk;
}

Error cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kOk;
}

// Every optional feature is absent.
Error cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;
  return kOk;
}

Error cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = knobs.contexts >> device & 1;
  return kOk;
}

// A context's handle is its device's number plus one.
Error cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = device + 1;
  return enter(device, __func__);
}

Error cuCtxGetCurrent(intptr_t* context) {
  *context = (knobs.contexts >> currentDevice() & 1) != 0 ? currentDevice() + 1 : 0;
  return kOk;
}

Error cuCtxSetCurrent(intptr_t context) {
  return context == 0 ? kOk : cudaSetDevice(static_cast<int>(context - 1));
}

int nvmlInit() {
  return 0;
}

int nvmlInit_v2() {
  return 0;
}

// Torch needs the rest to exist when it explains a lack of memory.
int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus*/, void** device) {
  *device = nullptr;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, void* /*processes*/) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return unsupported(__func__);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return unsupported(__func__);
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return cudaDriverGetVersion(version);
}

}  // extern "C"

}  // namespace virtual_gpu
