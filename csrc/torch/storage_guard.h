#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <vector>

#include "torch/access.h"

namespace multiworld {

// Keeps the memory of a pending operation allocated. Holding a storage is not enough for that,
// because resize_() and share_memory_() give a storage new memory and free the old.
//
// On the CPU, freeing is put off until the guard is released: share_memory_() cannot be refused.
// That takes a deleter of ours, which would make the CUDA allocator ignore record_stream(). So a
// CUDA storage is marked as not resizable instead. The owner serializes the calls.
class StorageGuard {
 public:
  // Dropping this may need the GIL.
  struct Released {
    std::vector<c10::Storage> storages;
    std::vector<std::unique_ptr<void, c10::DeleterFnPtr>> allocations;
  };

  StorageGuard() = default;
  StorageGuard(StorageGuard&&) = delete;
  ~StorageGuard() { release(); }

  void protect(c10::ArrayRef<Access> accesses);

  // Returns what only the guard has kept alive, so that the caller can drop it outside its locks.
  Released release();

 private:
  c10::SmallVector<void*, 2> allocations_;
  std::vector<c10::Storage> fixedSize_;
};

}  // namespace multiworld
