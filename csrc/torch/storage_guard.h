#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <vector>

#include "torch/access.h"

namespace multiworld {

// Whether other processes or other storages may use this memory too.
bool isSharedMemory(const c10::DataPtr& data);

// Keeps the memory of a pending operation allocated. A reference to the storage is not enough,
// because resize_() and share_memory_() give a storage new memory and free the old.
//
// share_memory_() cannot be prevented, so for CPU storages the guard wraps the deleter and defers
// the free until release(). A wrapped deleter would make the CUDA caching allocator ignore
// record_stream(), so CUDA storages are marked as not resizable instead. The class is not
// thread-safe.
class StorageGuard {
 public:
  // Destroying a Released may need the GIL.
  struct Released {
    std::vector<c10::Storage> storages;
    std::vector<std::unique_ptr<void, c10::DeleterFnPtr>> allocations;
  };

  StorageGuard() = default;
  StorageGuard(StorageGuard&&) = delete;
  ~StorageGuard() { release(); }

  void protect(c10::ArrayRef<Access> accesses);

  // Ends the protection. Returns the memory that the guard kept alive, so that the caller can free
  // it outside its locks.
  Released release();

 private:
  c10::SmallVector<void*, 2> allocations_;
  std::vector<c10::Storage> fixedSize_;
};

}  // namespace multiworld
