// A fabric is a System V segment that is marked for removal at once. Linux lets other processes
// attach it all the same, and it needs no file or descriptor.

#include "nccl/fabric.h"

#include <sys/shm.h>

#include <map>
#include <mutex>
#include <random>

namespace virtual_gpu {
namespace {

// The fabrics that this process has made and not yet joined.
std::mutex unclaimedMutex;
auto& unclaimed = *new std::map<uint64_t, Fabric*>;

Fabric* attach(int segment) {
  void* const address = shmat(segment, nullptr, 0);
  return reinterpret_cast<intptr_t>(address) == -1 ? nullptr : static_cast<Fabric*>(address);
}

}  // namespace

bool createFabric(UniqueId& id) {
  std::random_device random;
  id = {-1, uint64_t{random()} << 32 | random(), {}};
  id.segment = shmget(IPC_PRIVATE, sizeof(Fabric), SHM_NORESERVE | 0600);
  Fabric* const fabric = attach(id.segment);
  shmctl(id.segment, IPC_RMID, nullptr);
  if (fabric == nullptr) return false;
  fabric->token = id.token;
  const std::lock_guard lock(unclaimedMutex);
  unclaimed[id.token] = fabric;
  return true;
}

Fabric* attachFabric(const UniqueId& id) {
  {
    const std::lock_guard lock(unclaimedMutex);
    if (const auto own = unclaimed.extract(id.token)) return own.mapped();
  }
  // The number may since have gone to another segment.
  shmid_ds status{};
  if (shmctl(id.segment, IPC_STAT, &status) != 0 || status.shm_segsz != sizeof(Fabric)) {
    return nullptr;
  }
  Fabric* const fabric = attach(id.segment);
  if (fabric == nullptr || fabric->token == id.token) return fabric;
  detachFabric(fabric);
  return nullptr;
}

void detachFabric(Fabric* fabric) {
  if (fabric != nullptr) shmdt(fabric);
}

}  // namespace virtual_gpu
