#include "torch/storage_guard.h"

#include <ATen/MapAllocator.h>
#include <c10/core/RefcountedDeleter.h>
#include <libshm.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace multiworld {
namespace {

// Each kind of CPU memory has its own deleter, and a process has only a few kinds: torch's own,
// pinned memory, NumPy's and mapped files.
constexpr size_t kMaxDeleters = 32;

struct Registry {
  struct Allocation {
    int guards = 0;
    std::vector<c10::DeleterFnPtr> deferredDeleters;
  };

  std::mutex mutex;                                   // Guards the fields below.
  std::unordered_map<void*, Allocation> allocations;  // Keyed by the DataPtr's context.
  std::unordered_map<c10::StorageImpl*, int> fixedSize;
  std::array<c10::DeleterFnPtr, kMaxDeleters> originals{};
};

// The registry is never destroyed, since tensors are freed until the process ends. The fork
// handlers keep it usable in a child.
Registry& registry() {
  static Registry* const instance = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *instance;
}

template <size_t kIndex>
void freeUnlessGuarded(void* context) {
  Registry& all = registry();
  std::unique_lock lock(all.mutex);
  const c10::DeleterFnPtr original = all.originals[kIndex];
  if (const auto guarded = all.allocations.find(context); guarded != all.allocations.end()) {
    return guarded->second.deferredDeleters.push_back(original);
  }
  lock.unlock();
  original(context);
}

constexpr auto kWrappers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<c10::DeleterFnPtr, kMaxDeleters>{freeUnlessGuarded<kIndex>...};
}(std::make_index_sequence<kMaxDeleters>());

// The wrapper is never removed, because restoring the original could race with the user's
// resize_().
bool wrapDeleter(const c10::Storage& storage, Registry& all) {
  c10::DataPtr& data = storage.mutable_data_ptr();
  const c10::DeleterFnPtr deleter = data.get_deleter();
  if (std::ranges::count(kWrappers, deleter) > 0) return true;
  // Torch recognizes such memory by its deleter. It cannot be freed during an operation anyway: it
  // is not resizable, or it has other owners.
  if (isSharedMemory(data)) return false;
  for (size_t i = 0; i < kMaxDeleters; ++i) {
    if (all.originals[i] == nullptr) all.originals[i] = deleter;
    if (all.originals[i] == deleter) return data.compare_exchange_deleter(deleter, kWrappers[i]);
  }
  return false;
}

}  // namespace

bool isSharedMemory(const c10::DataPtr& data) {
  return at::MapAllocator::fromDataPtr(data) != nullptr ||
         at::RefcountedMapAllocator::fromDataPtr(data) != nullptr ||
         THManagedMapAllocator::fromDataPtr(data) != nullptr ||
         data.get_deleter() == c10::refcounted_deleter;
}

void StorageGuard::protect(c10::ArrayRef<Access> accesses) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  for (const Access& access : accesses) {
    const c10::Storage& storage = access.storage;
    c10::StorageImpl* const impl = storage.unsafeGetStorageImpl();
    void* const context = storage.data_ptr().get_context();
    if (access.extent.memory.empty() || context == nullptr) continue;
    if (storage.device_type() == c10::kCPU && wrapDeleter(storage, all)) {
      ++all.allocations[context].guards;
      allocations_.push_back(context);
    } else if ((impl->resizable() && impl->allocator() != nullptr) ||
               all.fixedSize.contains(impl)) {
      ++all.fixedSize[impl];
      fixedSize_.push_back(storage);
      impl->set_resizable(false);
    }
  }
}

StorageGuard::Released StorageGuard::release() {
  if (allocations_.empty() && fixedSize_.empty()) return {};
  Released released{std::exchange(fixedSize_, {}), {}};
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  for (void* context : std::exchange(allocations_, {})) {
    const auto entry = all.allocations.find(context);
    if (--entry->second.guards > 0) continue;
    for (const auto free : entry->second.deferredDeleters) {
      released.allocations.emplace_back(context, free);
    }
    all.allocations.erase(entry);
  }
  for (const c10::Storage& storage : released.storages) {
    const auto entry = all.fixedSize.find(storage.unsafeGetStorageImpl());
    if (--entry->second > 0) continue;
    entry->first->set_resizable(true);
    all.fixedSize.erase(entry);
  }
  return released;
}

}  // namespace multiworld
