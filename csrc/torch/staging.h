#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"
#include "collectives/call.h"
#include "torch/access.h"
#include "torch/gpu.h"

namespace multiworld {

DType dtypeOf(const at::Tensor& tensor);

// How the tensors of an operation travel.
enum class Route : uint8_t {
  kHost,    // CPU tensors, through the host engine.
  kStaged,  // CUDA tensors, copied to pinned memory for the host engine.
  kDevice,  // CUDA tensors, through the device engine. No input is copied before repack().
  kFake,    // Any tensors, through the FakeEngine.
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

  // A private copy of `tensor`, for an operation whose result is not wanted.
  Bytes scratch(const at::Tensor& tensor);

  // One buffer of `rows` blocks, of which tensor i of either list uses block i % rows. All tensors
  // must have one size. `combine` adds an input to a block that already holds another.
  using Combine = void (*)(const at::Tensor& block, const at::Tensor& input);
  Bytes joined(int64_t rows, c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs,
               Combine combine = nullptr);

  // Keeps `tensor` alive with the others, and returns its memory.
  Bytes hold(const at::Tensor& tensor);

  c10::ArrayRef<Access> accesses() const { return accesses_; }

  // Adds the accesses that could collide with those of another operation of the same call.
  void listOperands(size_t operation, std::vector<Operand>& operands) const;

  // Throws std::invalid_argument if two outputs share memory.
  void requireSeparateOutputs() const;

  // Whether the storage of an output has been given other memory since it was staged.
  bool hasOutputMoved() const;

  // A copy of one of its input buffers, for the operation to read instead.
  Bytes copyOf(Bytes block);

  // Replaces the inputs of `call` that its outputs would overwrite with copies.
  void separate(collectives::Call& call, int rank);

  // The same for an input that must stay in one piece. `output` may be block `rank` of it.
  Bytes separateWhole(Bytes input, Bytes output, int rank);

  // The device of the tensors.
  c10::Device device() const { return first_.defined() ? first_.device() : c10::kCPU; }

  // The dtype and the device of the buffers, except on Route::kStaged.
  at::TensorOptions bufferOptions() const {
    return at::TensorOptions(device()).dtype(
        converted_.value_or(first_.defined() ? first_.scalar_type() : at::kByte));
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
    Combine combine = nullptr;
  };

  Bytes stage(const at::Tensor& tensor, bool read, bool written);
  void addAccess(const at::Tensor& tensor, bool read, bool written);
  at::Tensor bufferFor(const at::Tensor& tensor, c10::IntArrayRef sizes);
  void pack(const Copy& input) const;
  void addInput(Copy input);

  Route route_ = Route::kHost;
  std::optional<c10::Stream> origin_;  // On Route::kStaged, the stream of the call.
  std::optional<at::ScalarType> converted_;
  at::Tensor factor_;
  at::Tensor first_;
  bool isScratch_ = false;
  c10::SmallVector<Access, 2> accesses_;
  std::vector<c10::Storage> held_;
  std::vector<Copy> packedInputs_;
  std::vector<Copy> packedOutputs_;
};

}  // namespace multiworld
