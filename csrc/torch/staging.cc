#include "torch/staging.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace multiworld {
namespace {

Bytes memoryOf(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

// Returns a view of `tensor` that keeps pointing at its current memory. A copy to or from a CPU
// tensor may run on another thread, and must not follow the storage if the user resizes it
// meanwhile.
at::Tensor fixedViewOf(const at::Tensor& tensor) {
  at::Tensor view = tensor.tensor_data();
  if (!tensor.is_cpu()) return view;
  const c10::Storage& storage = tensor.storage();
  view.unsafeGetTensorImpl()->set_storage_keep_dtype(
      c10::Storage({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), tensor.device())));
  return view;
}

}  // namespace

// Without a target device, torch would look the pointer up with a call that creates a CUDA context
// on the current device.
at::Tensor tensorAt(void* data, int64_t count, at::TensorOptions options) {
  return at::for_blob(data, {count}).options(options).target_device(options.device()).make_tensor();
}

DType dtypeOf(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBool: return DType::kBool;
    case at::kChar: return DType::kInt8;
    case at::kShort: return DType::kInt16;
    case at::kInt: return DType::kInt32;
    case at::kLong: return DType::kInt64;
    case at::kByte: return DType::kUInt8;
    case at::kUInt16: return DType::kUInt16;
    case at::kUInt32: return DType::kUInt32;
    case at::kUInt64: return DType::kUInt64;
    case at::kHalf: return DType::kFloat16;
    case at::kBFloat16: return DType::kBFloat16;
    case at::kFloat: return DType::kFloat32;
    case at::kDouble: return DType::kFloat64;
    case at::kComplexHalf: return DType::kComplex32;
    case at::kComplexFloat: return DType::kComplex64;
    case at::kComplexDouble: return DType::kComplex128;
    case at::kFloat8_e4m3fn: return DType::kFloat8E4M3;
    case at::kFloat8_e5m2: return DType::kFloat8E5M2;
    case at::kFloat8_e4m3fnuz: return DType::kFloat8E4M3Fnuz;
    case at::kFloat8_e5m2fnuz: return DType::kFloat8E5M2Fnuz;
    default: return DType::kOpaque;
  }
}

void Staging::addAccess(const at::Tensor& tensor, bool read, bool written) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized()) {
    throw TypeError("this operation needs dense tensors, not sparse, nested or quantized ones");
  }
  if (!first_.defined()) first_ = tensor;
  if (tensor.scalar_type() != first_.scalar_type()) {
    throw TypeError(concat("the tensors of one operation must have one dtype, not ",
                           nameOf(dtypeOf(first_)), " and ", nameOf(dtypeOf(tensor))));
  }
  if (tensor.device() != first_.device()) {
    throw std::invalid_argument(concat("the tensors of one operation must be on one device, not ",
                                       first_.device(), " and ", tensor.device()));
  }
  if (!tensor.has_storage()) throw std::invalid_argument("a tensor has no memory: no storage");
  const Access& access = accesses_.emplace_back(tensor, written);
  if (!written || access.sizes.empty()) return;
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw std::invalid_argument("cannot write to an expanded tensor, whose elements share memory");
  }
  // An in-place reduction may overlap itself, since aliased elements all get the same result.
  if (!read && overlapsItself(access)) {
    throw std::invalid_argument("cannot write to a view whose elements share memory");
  }
}

Bytes Staging::stage(const at::Tensor& tensor, bool read, bool written) {
  addAccess(tensor, read, written);
  const bool scaled = read && factor_.defined();
  if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() && !converted_ && !scaled &&
      !isScratch_ && route_ != Route::kStaged) {
    return accesses_.back().extent.memory;
  }
  const c10::InferenceMode noAutograd;
  const Copy copy{fixedViewOf(tensor), bufferFor(tensor, tensor.sizes()), scaled};
  if (read) addInput(copy);
  if (written) packedOutputs_.push_back(copy);
  return hold(copy.packed);
}

Bytes Staging::scratch(const at::Tensor& tensor) {
  isScratch_ = true;
  return input(tensor);
}

Bytes Staging::joined(int64_t rows, c10::ArrayRef<at::Tensor> inputs,
                      c10::ArrayRef<at::Tensor> outputs, Combine combine) {
  for (const at::Tensor& tensor : inputs) addAccess(tensor, true, false);
  for (const at::Tensor& tensor : outputs) addAccess(tensor, false, true);
  const at::Tensor& prototype = inputs.empty() ? outputs.front() : inputs.front();
  const c10::InferenceMode noAutograd;
  const at::Tensor all = bufferFor(prototype, {rows, prototype.numel()});
  const auto copyFor = [&](const at::Tensor& tensor, int64_t index) {
    if (tensor.numel() != prototype.numel()) {
      throw std::invalid_argument(concat("the tensors of this call must have one size, not ",
                                         prototype.sizes(), " and ", tensor.sizes()));
    }
    return Copy{fixedViewOf(tensor), all[index % rows].view(tensor.sizes())};
  };
  for (int64_t index = 0; const at::Tensor& tensor : inputs) {
    Copy copy = copyFor(tensor, index);
    copy.scaled = factor_.defined();
    if (index++ >= rows) copy.combine = combine;
    addInput(std::move(copy));
  }
  for (int64_t index = 0; const at::Tensor& tensor : outputs) {
    packedOutputs_.push_back(copyFor(tensor, index++));
  }
  return hold(all);
}

void Staging::addInput(Copy input) {
  if (route_ != Route::kDevice) pack(input);
  packedInputs_.push_back(std::move(input));
}

void Staging::pack(const Copy& input) const {
  const at::Tensor& packed = input.packed;
  if (input.combine != nullptr) return input.combine(packed, input.original.to(packed.options()));
  packed.copy_(input.original);
  if (input.scaled) packed.mul_(factor_.is_cpu() ? factor_ : factor_.to(packed.device()));
}

Bytes Staging::hold(const at::Tensor& tensor) {
  held_.push_back(tensor.storage());
  return memoryOf(tensor);
}

at::Tensor Staging::bufferFor(const at::Tensor& tensor, c10::IntArrayRef sizes) {
  const at::ScalarType dtype = converted_.value_or(tensor.scalar_type());
  if (route_ != Route::kStaged) return at::empty(sizes, tensor.options().dtype(dtype));
  const int device = gpu::deviceOf(tensor);
  // Pinning memory needs a CUDA context, and would otherwise use device 0's.
  const c10::DeviceGuard onDevice(gpu::cuda(device));
  origin_ = gpu::Stream::current(device).torch;
  return at::empty(sizes, at::TensorOptions(dtype).device(at::kCPU).pinned_memory(true));
}

Bytes Staging::separateContiguous(Bytes input, Bytes output, int rank) {
  const bool inPlace = output.data() == input.data() + rank * output.size();
  return overlap(input, output) && !inPlace ? copyOf(input) : input;
}

void Staging::separate(collectives::Call& call, int rank) {
  const auto conflicts = [rank](Bytes block, const std::vector<Bytes>& others) {
    const auto isSame = [block](Bytes other) {
      return other.data() == block.data() && other.size() == block.size();
    };
    for (size_t i = 0; i < others.size(); ++i) {
      if (overlap(block, others[i]) && !(std::cmp_equal(i, rank) && isSame(others[i]))) return true;
    }
    return false;
  };
  if (call.sent.empty()) {
    if (conflicts(call.own, call.received)) call.own = copyOf(call.own);
    return;
  }
  const bool ownConflicts = conflicts(call.own, call.sent);
  for (Bytes& block : call.sent) {
    const auto overwrites = [block](Bytes output) { return overlap(block, output); };
    if ((ownConflicts && overwrites(call.own)) || std::ranges::any_of(call.received, overwrites)) {
      block = copyOf(block);
    }
  }
}

Bytes Staging::copyOf(Bytes block) {
  const c10::InferenceMode noAutograd;
  const c10::Device device = route_ == Route::kStaged ? c10::kCPU : first_.device();
  const at::Tensor view =
      tensorAt(block.data(), std::ssize(block), at::TensorOptions(at::kByte).device(device));
  const at::Tensor copy = at::empty(view.sizes(), view.options());
  addInput({view, copy});
  return hold(copy);
}

bool Staging::mustFollow(const Staging& earlier) const {
  if (!copiesInputs() && !earlier.needsUnpacking()) return false;
  return std::ranges::any_of(earlier.accesses_, [this](const Access& theirs) {
    const auto conflicts = [&theirs](const Access& own) {
      return overlap(own.extent.memory, theirs.extent.memory);
    };
    return theirs.extent.written && std::ranges::any_of(accesses_, conflicts);
  });
}

// A scratch copy cannot conflict, because it is made before any later operation of its call writes.
void Staging::listOperands(size_t operation, std::vector<Operand>& operands) const {
  if (isScratch_) return;
  for (const Access& access : accesses_) operands.push_back({operation, &access});
}

void Staging::requireSeparateOutputs() const {
  std::vector<Operand> outputs;
  for (const Access& access : accesses_) {
    if (access.extent.written) outputs.push_back({0, &access});
  }
  forEachConflict(std::move(outputs), [](const Operand&, const Operand&) {
    throw std::invalid_argument("two outputs of this call share memory");
  });
}

bool Staging::hasOutputMoved() const {
  return std::ranges::any_of(accesses_, [](const Access& access) {
    return access.extent.written && !access.extent.memory.empty() && access.hasMoved();
  });
}

void Staging::repack() const {
  const c10::OptionalStreamGuard guard(origin_);
  const c10::InferenceMode noAutograd;
  for (const Copy& input : packedInputs_) pack(input);
}

// On Route::kStaged the copies run on the caller's stream, because earlier work on that stream may
// still be using the output.
void Staging::unpack() const {
  const c10::OptionalStreamGuard guard(origin_);
  const c10::InferenceMode noAutograd;
  for (const Copy& output : packedOutputs_) output.original.copy_(output.packed);
  if (origin_) origin_->synchronize();  // A strided copy ends with an asynchronous kernel.
}

}  // namespace multiworld
