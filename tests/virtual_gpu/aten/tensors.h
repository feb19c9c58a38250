#pragma once

// Tensors as bytes: views of device memory for CPU kernels, and the ranges that they cover.

#include <ATen/EmptyTensor.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>

#include "cuda/work.h"

namespace virtual_gpu {

// Calls `visit` with each defined tensor in an argument or result.
inline void forEachTensor(const c10::IValue& value,
                          c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) forEachTensor(item, visit);
  }
}

// Returns `value` with each defined tensor replaced. Lists are copied.
inline c10::IValue mapTensors(const c10::IValue& value,
                              c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(mapTensors(item, replace));
  return list;
}

struct Layout {
  explicit Layout(const at::Tensor& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), dtype(tensor.scalar_type()) {}

  at::DimVector sizes;
  at::DimVector strides;
  at::ScalarType dtype;
};

inline size_t spanOf(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

inline at::Tensor onCpuLike(const at::Tensor& tensor, c10::Storage storage) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  if (tensor.is_conj()) made._set_conj(true);
  if (tensor.is_neg()) made._set_neg(true);
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    made.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return made;
}

// A CPU tensor with the same layout and memory of its own, which is not initialized.
inline at::Tensor scratchLike(const at::Tensor& tensor) {
  return onCpuLike(tensor, {c10::Storage::use_byte_size_t(), static_cast<int64_t>(spanOf(tensor)),
                            c10::GetAllocator(c10::kCPU), true});
}

// A CPU tensor on the same memory. Like a kernel's pointer, it does not keep that memory allocated.
inline at::Tensor aliasOf(const at::Tensor& tensor) {
  const size_t span = spanOf(tensor);
  TORCH_CHECK(
      span == 0 || tensor.storage_offset() * tensor.itemsize() + span <= tensor.storage().nbytes(),
      "CUDA error: a kernel was given a tensor whose storage has been freed");
  c10::DataPtr data(const_cast<void*>(tensor.const_data_ptr()), c10::kCPU);
  return onCpuLike(tensor, {c10::Storage::use_byte_size_t(), span, std::move(data)});
}

// Adds the tensor's contiguous runs of bytes, or the first of them if it has very many. The gaps
// are left out, since another stream may use them.
inline void addAccesses(const at::Tensor& tensor, bool writes, std::vector<Access>& accesses) {
  constexpr int64_t kMostRuns = 32;
  if (tensor.numel() == 0) return;
  const char* const data = static_cast<const char*>(tensor.const_data_ptr());
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dimensions;  // Strides in bytes, and sizes.
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.size(i) == 1 || tensor.stride(i) == 0) continue;
    dimensions.emplace_back(tensor.stride(i) * tensor.itemsize(), tensor.size(i));
  }
  std::ranges::sort(dimensions);
  int64_t length = tensor.itemsize();
  auto outer = dimensions.begin();
  for (; outer != dimensions.end() && outer->first == length; ++outer) length *= outer->second;
  for (int64_t run = 0; run < kMostRuns; ++run) {
    int64_t offset = 0;
    int64_t rest = run;
    for (auto dimension = outer; dimension != dimensions.end(); ++dimension) {
      offset += rest % dimension->second * dimension->first;
      rest /= dimension->second;
    }
    if (rest > 0) return;
    accesses.push_back({data + offset, static_cast<size_t>(length), writes});
  }
}

}  // namespace virtual_gpu
