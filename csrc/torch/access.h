#pragma once

// Which memory an operation uses, and whether two uses overlap.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "base/bytes.h"

namespace multiworld {

// One operation's use of one of the caller's tensors.
struct Access {
  // Throws std::invalid_argument if the tensor's storage does not hold all its elements.
  Access(const at::Tensor& tensor, bool written);

  // Whether the storage has been reallocated since construction, as by resize_() or
  // share_memory_().
  bool hasMoved() const { return storage.data() != base; }

  c10::Storage storage;  // Held instead of the tensor, since `t.data = other` can repoint that.
  const void* base;
  Extent extent;

  // Both are empty if the elements fill the extent.
  c10::SmallVector<int64_t, 0> sizes;
  c10::SmallVector<int64_t, 0> strides;  // In bytes.
  int64_t itemSize;
};

// Whether two elements of one tensor are at the same address.
bool overlapsItself(const Access& access);

// An access, and the index of the operation that makes it.
struct Operand {
  size_t operation;
  const Access* access;
};

// Calls `report` for each pair of operands that share a byte, if at least one is written.
// Views that only interleave, such as the columns of a matrix, share none.
void forEachConflict(std::vector<Operand> operands,
                     c10::function_ref<void(const Operand&, const Operand&)> report);

}  // namespace multiworld
