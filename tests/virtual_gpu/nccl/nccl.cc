// NCCL's entry points.

#include <climits>
#include <cstdlib>
#include <cstring>

#include "nccl/arithmetic.h"
#include "nccl/group.h"

namespace virtual_gpu {
namespace {

// The start of ncclConfig_t. A field that is not set holds INT_MIN.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = INT_MIN, cgaClusterSize = INT_MIN, minCtas = INT_MIN, maxCtas = INT_MIN;
  const char* netName = nullptr;
};

bool isValid(const Config& config) {
  const auto atLeast = [](int value, int least) { return value == INT_MIN || value >= least; };
  return config.magic == Config().magic && atLeast(config.blocking, 0) && config.blocking <= 1 &&
         atLeast(config.cgaClusterSize, 0) && atLeast(config.minCtas, 1) &&
         atLeast(config.maxCtas, 1) && config.minCtas <= config.maxCtas;
}

Communicator* create(int rank, int size, int device, const Config& config) {
  const char* const forced = std::getenv("NCCL_COMM_BLOCKING");
  const bool blocking = (forced != nullptr ? std::atoi(forced) : config.blocking) != 0;
  knobs.blocking = blocking;
  knobs.min_ctas = config.minCtas;
  knobs.max_ctas = config.maxCtas;
  knobs.cga_cluster_size = config.cgaClusterSize;
  setNetName(config.netName);
  ++knobs.communicators;
  return new Communicator{rank, size, device, blocking};
}

// NCCL turns these calls into transfers. `callsFor` adds those for one peer.
Result forEachPeer(Communicator* communicator, const auto& callsFor) {
  startGroup();
  for (int peer = 0; peer < communicator->size; ++peer) callsFor(peer);
  return endGroup();
}

}  // namespace

extern "C" {

Error cudaMalloc(void** data, size_t bytes);
Error cudaFree(void* data);

Result ncclGetVersion(int* version) {
  *version = static_cast<int>(knobs.version);
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  switch (result) {
    case kSuccess: return "no error";
    case kUnhandledCudaError: return "unhandled cuda error";
    case kSystemError: return "unhandled system error";
    case kInternalError: return "internal error";
    case kInvalidArgument: return "invalid argument";
    case kInvalidUsage: return "invalid usage";
    case kRemoteError: return "remote process exited or there was a network error";
    case kInProgress: return "NCCL operation in progress";
  }
  return "the virtual GPU does not imitate this function";
}

const char* ncclGetLastError(Communicator* /*communicator*/) {
  return lastErrorDetail();
}

Result ncclGetUniqueId(UniqueId* id) {
  VIRTUAL_GPU_COUNT_CALL();
  return createFabric(*id) ? kSuccess : fail(kSystemError, "cannot make shared memory");
}

Result ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank,
                              const Config* given) {
  VIRTUAL_GPU_COUNT_CALL();
  const Config config = given != nullptr ? *given : Config();
  if (!isValid(config)) return fail(kInvalidArgument, "invalid config attribute");
  if (rank < 0 || rank >= size) return fail(kInvalidArgument, "invalid rank");
  if (size > kMostRanks) return fail(kInvalidArgument, "the imitation takes at most 16 ranks");
  if (enter(currentDevice(), __func__) != kOk) return kUnhandledCudaError;
  Communicator* const communicator = *made = create(rank, size, currentDevice(), config);
  return defer(*communicator, [communicator, id] { return communicator->join(id); });
}

Result ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** made,
                     const Config* given) {
  VIRTUAL_GPU_COUNT_CALL();
  Config config = given != nullptr ? *given : Config{.blocking = parent->blocking};
  if (!isValid(config)) return fail(kInvalidArgument, "invalid config attribute");
  Communicator* const child = color < 0 ? nullptr : create(0, 0, parent->device, config);
  *made = nullptr;
  return defer(*parent, [=] {
    const Result result = parent->split(color, key, child);
    if (result == kSuccess) {
      *made = child;
    } else if (child != nullptr) {
      child->free();
    }
    return result;
  });
}

// "network_error" names a communicator by the order of creation. The error does not release a
// kernel. Only for a nonblocking communicator does this call change anything.
Result ncclCommGetAsyncError(Communicator* communicator, Result* result) {
  VIRTUAL_GPU_COUNT_CALL();
  const Visit visit(*communicator, __func__, !communicator->blocking);
  if (!visit.valid) return kInvalidArgument;
  *result = communicator->state;
  if (*result == kSuccess && knobs.network_error == communicator->number) {
    communicator->state = *result = fail(kRemoteError, "said the imitation");
  }
  if (*result != kInProgress && !communicator->blocking) communicator->joinJob();
  return kSuccess;
}

// In a group, the flag rises at once and the rest is left to the group's end.
Result ncclCommAbort(Communicator* communicator) {
  VIRTUAL_GPU_COUNT_CALL();
  if (communicator == nullptr) return kSuccess;
  {
    const Visit visit(*communicator, __func__, false);
    if (!visit.valid) return kInvalidArgument;
    communicator->raiseAbortFlag();
    communicator->joinJob();
  }
  return freeAtEndOfGroup(*communicator);
}

Result ncclCommFinalize(Communicator* communicator) {
  VIRTUAL_GPU_COUNT_CALL();
  return defer(*communicator, [communicator] {
    communicator->awaitKernels();
    return kSuccess;
  });
}

Result ncclCommDestroy(Communicator* communicator) {
  VIRTUAL_GPU_COUNT_CALL();
  return communicator == nullptr ? kSuccess : freeAtEndOfGroup(*communicator);
}

Result ncclCommCount(const Communicator* communicator, int* size) {
  *size = communicator->size;
  return kSuccess;
}

Result ncclCommUserRank(const Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}

Result ncclCommCuDevice(const Communicator* communicator, int* device) {
  *device = communicator->device;
  return kSuccess;
}

// Registration only makes NCCL faster.
Result ncclCommRegister(Communicator* /*communicator*/, void* data, size_t, void** handle) {
  VIRTUAL_GPU_COUNT_CALL();
  *handle = data;
  return kSuccess;
}

Result ncclCommDeregister(Communicator* /*communicator*/, void* /*handle*/) {
  VIRTUAL_GPU_COUNT_CALL();
  return kSuccess;
}

Result ncclMemAlloc(void** data, size_t bytes) {
  return cudaMalloc(data, bytes) == kOk ? kSuccess : kUnhandledCudaError;
}

Result ncclMemFree(void* data) {
  return cudaFree(data) == kOk ? kSuccess : kUnhandledCudaError;
}

Result ncclRedOpCreatePreMulSum(int* op, const char* scalar, int type, int isOnHost,
                                Communicator* communicator) {
  VIRTUAL_GPU_COUNT_CALL();
  const Visit visit(*communicator, __func__);
  if (!visit.valid || sizeOfType(type) == 0) return kInvalidArgument;
  Factor& factor = communicator->factors[*op = communicator->nextOp++];
  factor.type = type;
  if (isOnHost != 0) {
    std::memcpy(factor.value.data(), scalar, sizeOfType(type));
  } else {
    factor.onDevice = scalar;
  }
  return kSuccess;
}

Result ncclRedOpDestroy(int op, Communicator* communicator) {
  VIRTUAL_GPU_COUNT_CALL();
  const Visit visit(*communicator, __func__);
  if (visit.valid && communicator->factors.erase(op) == 1) return kSuccess;
  complain("ncclRedOpDestroy was called with an unknown reduction");
  return kInvalidArgument;
}

Result ncclGroupStart() {
  VIRTUAL_GPU_COUNT_CALL();
  startGroup();
  return kSuccess;
}

Result ncclGroupEnd() {
  VIRTUAL_GPU_COUNT_CALL();
  return endGroup();
}

Result ncclAllReduce(const char* in, char* out, size_t count, int type, int op, Communicator* comm,
                     void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kAllReduce, in, out, count, type, op}, comm, stream);
}

Result ncclBroadcast(const char* in, char* out, size_t count, int type, int root,
                     Communicator* comm, void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kBroadcast, in, out, count, type, kSum, root}, comm, stream);
}

Result ncclBcast(char* data, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclReduce(const char* in, char* out, size_t count, int type, int op, int root,
                  Communicator* comm, void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kReduce, in, out, count, type, op, root}, comm, stream);
}

Result ncclAllGather(const char* in, char* out, size_t count, int type, Communicator* comm,
                     void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kAllGather, in, out, count, type}, comm, stream);
}

Result ncclReduceScatter(const char* in, char* out, size_t count, int type, int op,
                         Communicator* comm, void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kReduceScatter, in, out, count, type, op}, comm, stream);
}

Result ncclSend(const char* in, size_t count, int type, int peer, Communicator* comm,
                void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kSend, in, nullptr, count, type, kSum, peer}, comm, stream);
}

Result ncclRecv(char* out, size_t count, int type, int peer, Communicator* comm, void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return enqueue(__func__, {Call::kRecv, nullptr, out, count, type, kSum, peer}, comm, stream);
}

Result ncclAlltoAll(const char* in, char* out, size_t count, int type, Communicator* comm,
                    void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return forEachPeer(comm, [&](int peer) {
    const size_t offset = peer * count * sizeOfType(type);
    ncclSend(in + offset, count, type, peer, comm, stream);
    ncclRecv(out + offset, count, type, peer, comm, stream);
  });
}

Result ncclGather(const char* in, char* out, size_t count, int type, int root, Communicator* comm,
                  void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return forEachPeer(comm, [&](int peer) {
    const size_t offset = peer * count * sizeOfType(type);
    if (peer == root) ncclSend(in, count, type, root, comm, stream);
    if (comm->rank == root) ncclRecv(out + offset, count, type, peer, comm, stream);
  });
}

Result ncclScatter(const char* in, char* out, size_t count, int type, int root, Communicator* comm,
                   void* stream) {
  VIRTUAL_GPU_COUNT_CALL();
  return forEachPeer(comm, [&](int peer) {
    const size_t offset = peer * count * sizeOfType(type);
    if (comm->rank == root) ncclSend(in + offset, count, type, peer, comm, stream);
    if (peer == root) ncclRecv(out, count, type, root, comm, stream);
  });
}

}  // extern "C"

}  // namespace virtual_gpu
