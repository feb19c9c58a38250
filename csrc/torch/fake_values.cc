#include "torch/fake_values.h"

#include <ATen/ops/zeros_like.h>

namespace multiworld::fake {
namespace {

// Torch has no arithmetic for some dtypes that a world can reduce.
at::Tensor widened(const at::Tensor& tensor) {
  if (tensor.is_complex()) return tensor.to(at::kComplexDouble);
  if (!tensor.is_floating_point()) return tensor.to(at::kLong);
  return tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
}

at::Tensor premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return factor.tensor_factor.defined() ? tensor.mul(factor.tensor_factor.reshape({}))
                                        : tensor.mul(factor.double_factor);
}

}  // namespace

void deliver(const at::Tensor& from, const at::Tensor& to) {
  from.numel() == to.numel() ? to.copy_(from.reshape(to.sizes())) : to.zero_();
}

void deliverToAll(const at::Tensor& from, const std::vector<at::Tensor>& outputs) {
  const at::Tensor apart = from.clone();
  for (const at::Tensor& output : outputs) deliver(apart, output);
}

void repeat(const at::Tensor& from, const at::Tensor& to) {
  if (to.numel() == 0) return;
  // A copy, since `from` may be a part of `to`.
  const at::Tensor rows = from.reshape({1, -1}).clone().expand({to.numel() / from.numel(), -1});
  to.is_contiguous() ? (void)to.view(rows.sizes()).copy_(rows) : deliver(rows, to);
}

at::Tensor reduced(const at::Tensor& tensor, const c10d::ReduceOp& op, int size) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return widened(tensor).mul(size);
    case c10d::ReduceOp::PREMUL_SUM: return premultiplied(widened(tensor), op).mul(size);
    case c10d::ReduceOp::PRODUCT: return widened(tensor).pow(size);
    case c10d::ReduceOp::BXOR: return size % 2 == 0 ? at::zeros_like(tensor) : tensor.clone();
    default: return tensor.clone();
  }
}

void clearNan(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) return;
  const at::Tensor wide = widened(tensor);
  tensor.copy_(wide.masked_fill(wide.isnan(), 0));
}

std::vector<at::Tensor> blocksOf(const at::Tensor& tensor, c10::IntArrayRef rows, int size) {
  if (tensor.dim() == 0) return {tensor};
  return rows.empty() ? tensor.tensor_split(size) : tensor.split_with_sizes(rows);
}

}  // namespace multiworld::fake
