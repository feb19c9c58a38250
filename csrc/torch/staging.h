#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"
#include "collectives/call.h"
#include "torch/gpu.h"

namespace multiworld {

DType dtypeOf(const at::Tensor& tensor);

// How the tensors of an operation travel.
enum class Route : uint8_t {
  kHost,    // CPU tensors, over the host engine.
  kStaged,  // CUDA tensors, copied to pinned memory for the host engine.
  kNccl,    // CUDA tensors, over NCCL. No input is copied before repack().
};

// Turns the tensors of one operation into plain buffers, in row-major order, and keeps them alive.
//
// A contiguous tensor is used where it lies. Any other goes through a packed copy, so that ranks
// may differ in layout and memory outside a view is never touched. All the tensors must have one
// dtype and device. The methods throw std::invalid_argument or TypeError.
class Staging {
 public:
  Staging() = default;
  explicit Staging(Route route) : route_(route) {}

  // From now on, buffers hold the elements converted to `dtype`.
  void convertTo(at::ScalarType dtype) { converted_ = dtype; }

  // From now on, what is read is first multiplied by `factor`, in a copy.
  void scaleBy(at::Tensor factor) { factor_ = std::move(factor); }

  Bytes input(const at::Tensor& tensor) { return stage(tensor, true, false); }
  Bytes output(const at::Tensor& tensor) { return stage(tensor, false, true); }
  Bytes inPlace(const at::Tensor& tensor) { return stage(tensor, true, true); }

  // For Route::kNccl: one buffer that holds `tensors`, which have one size, end to end.
  Bytes joined(c10::ArrayRef<at::Tensor> tensors, bool written);

  // Keeps `tensor` alive with the others, and returns its memory.
  Bytes hold(const at::Tensor& tensor);

  c10::ArrayRef<Extent> extents() const { return extents_; }

  // Replaces the inputs of `call` that its outputs would overwrite with copies.
  void separate(collectives::Call& call, int rank);

  // The same for an input that must stay in one piece. `output` may be block `rank` of it.
  Bytes separateWhole(Bytes input, Bytes output, int rank);

  // The device of the tensors, on Route::kStaged.
  std::optional<int> stagedFrom() const {
    return origin_ ? std::optional(origin_->device) : std::nullopt;
  }

  // Whether an output is in a copy, and what then completes a successful operation.
  bool needsUnpacking() const { return !packedOutputs_.empty(); }
  void unpack() const;

  // Whether the order of collectives alone would not give this one what `earlier` writes, because
  // one of the two works on a copy. repack() then reads the inputs anew.
  bool copiesInputs() const { return !packedInputs_.empty(); }
  bool mustFollow(const Staging& earlier) const;
  void repack() const;

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor packed;
    bool scaled = false;
  };

  struct Origin {
    int device;
    c10::Stream stream;
  };

  Bytes stage(const at::Tensor& tensor, bool read, bool written);
  void check(const at::Tensor& tensor, bool written);
  at::Tensor bufferFor(const at::Tensor& tensor);
  Bytes copyOf(Bytes block);
  void pack(const Copy& input) const;
  void addInput(Copy input);

  Route route_ = Route::kHost;
  std::optional<Origin> origin_;
  std::optional<at::ScalarType> converted_;
  at::Tensor factor_;
  at::Tensor first_;
  c10::SmallVector<c10::Storage, 2> held_;  // Not tensors, which `t.data = other` points elsewhere.
  c10::SmallVector<Extent, 2> extents_;
  std::vector<Copy> packedInputs_;
  std::vector<Copy> packedOutputs_;
};

}  // namespace multiworld
