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

// A flat tensor over memory that it does not own.
at::Tensor tensorAt(void* data, int64_t count, at::TensorOptions options);

// Which engine runs an operation, and how its tensors get there.
enum class Route : uint8_t {
  kHost,    // CPU tensors, through the host engine.
  kStaged,  // CUDA tensors, copied to pinned memory for the host engine.
  kDevice,  // CUDA tensors, through the device engine. No input is copied before repack().
  kFake,    // Any tensors, through the FakeEngine.
};

// Turns the tensors of one operation into plain buffers, in row-major order, and keeps them alive.
//
// A contiguous tensor is used in place. Any other tensor goes through a packed copy, so that ranks
// may use different layouts and memory outside a view is never accessed. All tensors must have the
// same dtype and device. The methods throw std::invalid_argument or TypeError.
class Staging {
 public:
  Staging() = default;
  explicit Staging(Route route) : route_(route) {}

  // Tensors staged after this call are converted to `dtype` in their buffers.
  void convertTo(at::ScalarType dtype) { converted_ = dtype; }

  // Inputs staged after this call are copied and multiplied by `factor`.
  void scaleBy(at::Tensor factor) { factor_ = std::move(factor); }

  Bytes input(const at::Tensor& tensor) { return stage(tensor, true, false); }
  Bytes output(const at::Tensor& tensor) { return stage(tensor, false, true); }
  Bytes inPlace(const at::Tensor& tensor) { return stage(tensor, true, true); }

  // Stages a private copy of `tensor`, for an in-place operation whose result is discarded.
  Bytes scratch(const at::Tensor& tensor);

  // Stages all tensors in one buffer of `rows` blocks. Tensor i of either list uses block i % rows,
  // and all must have the same size. `combine` reduces an input into a block that already holds
  // one.
  using Combine = void (*)(const at::Tensor& block, const at::Tensor& input);
  Bytes joined(int64_t rows, c10::ArrayRef<at::Tensor> inputs, c10::ArrayRef<at::Tensor> outputs,
               Combine combine = nullptr);

  // Keeps the storage of `tensor` alive for as long as this object, and returns the tensor's
  // memory.
  Bytes hold(const at::Tensor& tensor);

  c10::ArrayRef<Access> accesses() const { return accesses_; }

  // Appends the accesses that could conflict with those of another operation in the same call.
  void listOperands(size_t operation, std::vector<Operand>& operands) const;

  // Throws std::invalid_argument if two outputs share memory.
  void requireSeparateOutputs() const;

  // Whether an output's storage has been reallocated since it was staged.
  bool hasOutputMoved() const;

  // Returns a copy of the input buffer `block`, for the operation to read instead.
  Bytes copyOf(Bytes block);

  // Replaces the inputs of `call` that its outputs would overwrite with copies.
  void separate(collectives::Call& call, int rank);

  // Like separate(), for an input that must stay contiguous. No copy is needed if `output` is
  // exactly block `rank` of the input.
  Bytes separateContiguous(Bytes input, Bytes output, int rank);

  // The device of the tensors.
  c10::Device device() const { return first_.defined() ? first_.device() : c10::kCPU; }

  // The dtype and the device of the buffers, except on Route::kStaged.
  at::TensorOptions bufferOptions() const {
    return at::TensorOptions(device()).dtype(
        converted_.value_or(first_.defined() ? first_.scalar_type() : at::kByte));
  }

  // Outputs that are staged in a copy must be copied back with unpack() after the operation
  // succeeds.
  bool needsUnpacking() const { return !packedOutputs_.empty(); }
  void unpack() const;

  // mustFollow() returns whether this operation must wait for `earlier` to finish. That is so if it
  // uses memory that `earlier` writes and one of the two works on a copy, since the engine's order
  // of collectives does not cover the copies. repack() then copies the inputs again.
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
  std::optional<c10::Stream> origin_;  // On Route::kStaged, the caller's current stream.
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
