#pragma once

// The parts of NCCL and of the CUDA runtime that the engine calls. They are declared here and
// loaded with dlopen, so that one build works with every torch and needs no CUDA toolkit.
// tests/nccl/declarations.cc checks these declarations against the real headers.

#include <climits>
#include <cstddef>
#include <string>

namespace multiworld::nccl {

using CommHandle = void*;
using StreamHandle = void*;
using EventHandle = void*;

// NOLINTBEGIN(performance-enum-size): the sizes are NCCL's.
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class Op : int { kSum = 0, kProduct = 1, kMax = 2, kMin = 3, kAvg = 4 };
enum class Residence : int { kDevice = 0, kHost = 1 };
enum class Type : int {
  kInt8 = 0,
  kUInt8 = 1,
  kInt32 = 2,
  kUInt32 = 3,
  kInt64 = 4,
  kUInt64 = 5,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
};
// NOLINTEND(performance-enum-size)

struct UniqueId {
  char bytes[128];
};

// NCCL_CONFIG_UNDEF_INT: NCCL chooses the value of this Config field.
inline constexpr int kUnset = INT_MIN;

// ncclConfig_t as of NCCL 2.17. Later releases accept it and use defaults for their newer fields.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = kUnset;
  int cgaClusterSize = kUnset;
  int minCTAs = kUnset;
  int maxCTAs = kUnset;
  const char* netName = nullptr;
};

inline constexpr int kCudaNotReady = 600;
inline constexpr unsigned kCudaStreamNonBlocking = 1;
inline constexpr unsigned kCudaEventBlockingSync = 1;
inline constexpr unsigned kCudaEventDisableTiming = 2;
inline constexpr int kCudaCaptureModeRelaxed = 2;

#define MULTIWORLD_NCCL_FUNCTIONS(X)                                                           \
  X(ncclGetVersion, Result, int*)                                                              \
  X(ncclGetErrorString, const char*, Result)                                                   \
  X(ncclGetLastError, const char*, CommHandle)                                                 \
  X(ncclGetUniqueId, Result, UniqueId*)                                                        \
  X(ncclCommInitRankConfig, Result, CommHandle*, int, UniqueId, int, Config*)                  \
  X(ncclCommGetAsyncError, Result, CommHandle, Result*)                                        \
  X(ncclCommAbort, Result, CommHandle)                                                         \
  X(ncclRedOpCreatePreMulSum, Result, Op*, void*, Type, Residence, CommHandle)                 \
  X(ncclRedOpDestroy, Result, Op, CommHandle)                                                  \
  X(ncclGroupStart, Result, void)                                                              \
  X(ncclGroupEnd, Result, void)                                                                \
  X(ncclAllReduce, Result, const void*, void*, size_t, Type, Op, CommHandle, StreamHandle)     \
  X(ncclBroadcast, Result, const void*, void*, size_t, Type, int, CommHandle, StreamHandle)    \
  X(ncclReduce, Result, const void*, void*, size_t, Type, Op, int, CommHandle, StreamHandle)   \
  X(ncclAllGather, Result, const void*, void*, size_t, Type, CommHandle, StreamHandle)         \
  X(ncclReduceScatter, Result, const void*, void*, size_t, Type, Op, CommHandle, StreamHandle) \
  X(ncclSend, Result, const void*, size_t, Type, int, CommHandle, StreamHandle)                \
  X(ncclRecv, Result, void*, size_t, Type, int, CommHandle, StreamHandle)

#define MULTIWORLD_CUDA_FUNCTIONS(X)                                 \
  X(cudaGetErrorString, const char*, int)                            \
  X(cudaGetLastError, int, void)                                     \
  X(cudaGetDeviceCount, int, int*)                                   \
  X(cudaSetDevice, int, int)                                         \
  X(cudaDeviceGetPCIBusId, int, char*, int, int)                     \
  X(cudaThreadExchangeStreamCaptureMode, int, int*)                  \
  X(cudaDeviceGetStreamPriorityRange, int, int*, int*)               \
  X(cudaHostAlloc, int, void**, size_t, unsigned)                    \
  X(cudaMemsetAsync, int, void*, int, size_t, StreamHandle)          \
  X(cudaStreamCreateWithPriority, int, StreamHandle*, unsigned, int) \
  X(cudaStreamDestroy, int, StreamHandle)                            \
  X(cudaStreamSynchronize, int, StreamHandle)                        \
  X(cudaStreamIsCapturing, int, StreamHandle, int*)                  \
  X(cudaStreamWaitEvent, int, StreamHandle, EventHandle, unsigned)   \
  X(cudaEventCreateWithFlags, int, EventHandle*, unsigned)           \
  X(cudaEventSynchronize, int, EventHandle)                          \
  X(cudaEventElapsedTime, int, float*, EventHandle, EventHandle)     \
  X(cudaEventRecord, int, EventHandle, StreamHandle)                 \
  X(cudaEventQuery, int, EventHandle)

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define MULTIWORLD_DECLARE(name, returned, ...) returned (*name)(__VA_ARGS__) = nullptr;

// Nccl::get() and Cuda::get() load their library on first use and never unload it. On failure they
// throw a std::runtime_error that says how to fix the installation.
struct Nccl {
  // The library that MULTIWORLD_NCCL_LIBRARY names, or else the one that torch has loaded.
  static const Nccl& get();

  // The error string of `result`, with NCCL's latest warning. NCCL keeps one warning per process.
  std::string describe(Result result) const;

  std::string path;
  int version = 0;
  MULTIWORLD_NCCL_FUNCTIONS(MULTIWORLD_DECLARE)
};

struct Cuda {
  // The runtime at `overridePath`, or by default the one that torch has loaded. After the first
  // successful call the argument is ignored.
  static const Cuda& get(const std::string& overridePath = {});

  // Throws std::runtime_error unless `status` is success. `action` completes "cannot ...".
  void check(int status, const char* action) const;

  // Prepares one of the engine's threads for CUDA calls. Selects `device`, or CUDA would create a
  // context on device 0. Sets the relaxed capture mode, or a query from this thread would
  // invalidate another thread's graph capture.
  void initThread(int device) const;

  std::string path;
  MULTIWORLD_CUDA_FUNCTIONS(MULTIWORLD_DECLARE)
};

#undef MULTIWORLD_DECLARE

// "2.28.9" for 22809.
std::string describeVersion(int version);

}  // namespace multiworld::nccl
