#pragma once

// What a fake world's operations write. The arguments have been checked already.

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

namespace multiworld::fake {

// Copies in row-major order, whatever the shapes. If the sizes differ, no twin could have sent
// `from`, and `to` gets zeros.
void deliver(const at::Tensor& from, const at::Tensor& to);

// Delivers `from`, which may overlap them, to each of `outputs`.
void deliverToAll(const at::Tensor& from, const std::vector<at::Tensor>& outputs);

// Fills `to` with copies of `from`, one after another.
void repeat(const at::Tensor& from, const at::Tensor& to);

// The reduction of `size` copies of `tensor`.
at::Tensor reduced(const at::Tensor& tensor, const c10d::ReduceOp& op, int size);

// Replaces NaN with zero: in a buffer that waits for a broadcast, it can only mean "not set".
void clearNan(const at::Tensor& tensor);

// One view per rank, along the first dimension: of `rows`, or equal ones if that is empty.
std::vector<at::Tensor> blocksOf(const at::Tensor& tensor, c10::IntArrayRef rows, int size);

}  // namespace multiworld::fake
