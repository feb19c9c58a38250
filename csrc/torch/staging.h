#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"
#include "collectives/call.h"

namespace multiworld {

DType dtypeOf(const at::Tensor& tensor);

// Turns the tensors of one operation into plain buffers, in row-major order, and keeps them alive.
//
// A contiguous tensor is used where it lies. Any other goes through a packed copy, so that ranks
// may differ in layout and memory outside a view is never touched. All the tensors must have one
// dtype and device. The methods throw std::invalid_argument or TypeError.
class Staging {
 public:
  // From now on, buffers hold the elements converted to `dtype`.
  void convertTo(at::ScalarType dtype) { converted_ = dtype; }

  // From now on, what is read is first multiplied by `factor`, in a copy.
  void scaleBy(at::Tensor factor) { factor_ = std::move(factor); }

  Bytes input(const at::Tensor& tensor) { return stage(tensor, true, false); }
  Bytes output(const at::Tensor& tensor) { return stage(tensor, false, true); }
  Bytes inPlace(const at::Tensor& tensor) { return stage(tensor, true, true); }

  // Replaces the inputs of `call` that its outputs would overwrite with copies.
  void separate(collectives::Call& call, int rank);

  // Whether an output is in a copy, and what then completes a successful operation.
  bool needsUnpacking() const { return !packedOutputs_.empty(); }
  void unpack() const;

 private:
  Bytes stage(const at::Tensor& tensor, bool read, bool written);
  void check(const at::Tensor& tensor, bool written);
  Bytes copyOf(Bytes block);

  std::optional<at::ScalarType> converted_;
  at::Tensor factor_;
  at::Tensor first_;
  c10::SmallVector<at::Tensor, 2> held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> packedOutputs_;  // The user's, and the copy.
};

}  // namespace multiworld
