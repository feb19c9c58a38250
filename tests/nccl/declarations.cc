// Compiles only if csrc/nccl/api.h agrees with NVIDIA's headers.

#include <cuda_runtime_api.h>

#include <type_traits>

#include "nccl/api.h"
#include "nccl/limits.h"

#define THEIR_TYPE(name, ...) using name = decltype(::name);

// NCCL's header comes second, since it brings in templates that overload some of CUDA's functions.
namespace theirs {
MULTIWORLD_CUDA_FUNCTIONS(THEIR_TYPE)
}

#include <nccl.h>

namespace theirs {
MULTIWORLD_NCCL_FUNCTIONS(THEIR_TYPE)
}

namespace ours = multiworld::nccl;

// Maps each NVIDIA type to our declaration of it. Types that are not listed must be identical.
template <typename Theirs>
struct Translate : std::type_identity<Theirs> {};

template <typename Theirs>
using Ours = typename Translate<Theirs>::type;

template <typename Theirs>
struct Translate<Theirs*> : std::type_identity<Ours<Theirs>*> {};

template <typename Returned, typename... Arguments>
struct Translate<Returned(Arguments...)> : std::type_identity<Ours<Returned>(Ours<Arguments>...)> {
};

#define STANDS_FOR(Mine, Theirs)                          \
  template <>                                             \
  struct Translate<Theirs> : std::type_identity<Mine> {}; \
  static_assert(alignof(Mine) == alignof(Theirs));        \
  static_assert(sizeof(Mine) == sizeof(Theirs) || std::is_same_v<Mine, ours::Config>)

STANDS_FOR(ours::CommHandle, ncclComm_t);
STANDS_FOR(ours::StreamHandle, cudaStream_t);
STANDS_FOR(ours::EventHandle, cudaEvent_t);
STANDS_FOR(ours::Result, ncclResult_t);
STANDS_FOR(ours::Type, ncclDataType_t);
STANDS_FOR(ours::Op, ncclRedOp_t);
STANDS_FOR(ours::Residence, ncclScalarResidence_t);
STANDS_FOR(ours::UniqueId, ncclUniqueId);
STANDS_FOR(ours::Config, ncclConfig_t);
STANDS_FOR(int, cudaError_t);
STANDS_FOR(int, cudaStreamCaptureMode);
STANDS_FOR(int, cudaStreamCaptureStatus);

#define SAME_FUNCTION(name, returned, ...) \
  static_assert(std::is_same_v<Ours<theirs::name>, returned(__VA_ARGS__)>, #name);

namespace multiworld::nccl {
MULTIWORLD_NCCL_FUNCTIONS(SAME_FUNCTION)
MULTIWORLD_CUDA_FUNCTIONS(SAME_FUNCTION)
}  // namespace multiworld::nccl

#define SAME_VALUE(mine, theirs) static_assert(static_cast<long>(mine) == static_cast<long>(theirs))

SAME_VALUE(ours::Result::kSuccess, ncclSuccess);
SAME_VALUE(ours::Result::kInProgress, ncclInProgress);
SAME_VALUE(ours::Op::kSum, ncclSum);
SAME_VALUE(ours::Op::kProduct, ncclProd);
SAME_VALUE(ours::Op::kMax, ncclMax);
SAME_VALUE(ours::Op::kMin, ncclMin);
SAME_VALUE(ours::Op::kAvg, ncclAvg);
SAME_VALUE(ours::Residence::kDevice, ncclScalarDevice);
SAME_VALUE(ours::Residence::kHost, ncclScalarHostImmediate);
SAME_VALUE(ours::Type::kInt8, ncclInt8);
SAME_VALUE(ours::Type::kUInt8, ncclUint8);
SAME_VALUE(ours::Type::kInt32, ncclInt32);
SAME_VALUE(ours::Type::kUInt32, ncclUint32);
SAME_VALUE(ours::Type::kInt64, ncclInt64);
SAME_VALUE(ours::Type::kUInt64, ncclUint64);
SAME_VALUE(ours::Type::kFloat16, ncclFloat16);
SAME_VALUE(ours::Type::kFloat32, ncclFloat32);
SAME_VALUE(ours::Type::kFloat64, ncclFloat64);
SAME_VALUE(ours::Type::kBFloat16, ncclBfloat16);
SAME_VALUE(0, cudaSuccess);
SAME_VALUE(0, cudaStreamCaptureStatusNone);
SAME_VALUE(ours::kCudaNotReady, cudaErrorNotReady);
SAME_VALUE(ours::kCudaStreamNonBlocking, cudaStreamNonBlocking);
SAME_VALUE(ours::kCudaEventBlockingSync, cudaEventBlockingSync);
SAME_VALUE(ours::kCudaEventDisableTiming, cudaEventDisableTiming);
SAME_VALUE(ours::kCudaCaptureModeRelaxed, cudaStreamCaptureModeRelaxed);

// Our Config is a prefix of ncclConfig_t.
#define SAME_FIELD(name)                                                       \
  static_assert(offsetof(ours::Config, name) == offsetof(ncclConfig_t, name)); \
  static_assert(std::is_same_v<decltype(ours::Config::name), decltype(ncclConfig_t::name)>)

SAME_FIELD(size);
SAME_FIELD(magic);
SAME_FIELD(version);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);

constexpr ncclConfig_t kUnset = NCCL_CONFIG_INITIALIZER;
SAME_VALUE(sizeof(ours::Config), offsetof(ncclConfig_t, splitShare));
SAME_VALUE(ours::Config{}.magic, kUnset.magic);
SAME_VALUE(ours::Config{}.version, NCCL_VERSION(2, 17, 0));
SAME_VALUE(ours::kUnset, kUnset.minCTAs);
SAME_VALUE(ours::kOldestVersion, NCCL_VERSION(2, 28, 0));
