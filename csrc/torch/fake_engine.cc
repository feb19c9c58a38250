#include "torch/fake_engine.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/InferenceMode.h>

#include "torch/hooks.h"
#include "torch/staging.h"

namespace multiworld {
namespace {

// Torch has no arithmetic for some dtypes that a world supports.
at::Tensor widened(const at::Tensor& tensor) {
  if (tensor.is_complex()) return tensor.to(at::kComplexDouble);
  if (!tensor.is_floating_point()) return tensor.to(at::kLong);
  return tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
}

// The reduction of `size` copies of `tensor`.
at::Tensor reduced(const at::Tensor& tensor, Reduction reduction, int size) {
  switch (reduction) {
    case Reduction::kSum: return widened(tensor).mul(size);
    case Reduction::kProduct: return widened(tensor).pow(size);
    case Reduction::kXor: return size % 2 == 0 ? at::zeros_like(tensor) : tensor;
    default: return tensor;
  }
}

// In a tensor that waits for a broadcast, NaN can only mean that it was never set.
void replaceNanWithZero(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) return;
  const at::Tensor wide = widened(tensor);
  tensor.copy_(wide.masked_fill(wide.isnan(), 0));
}

}  // namespace

OperationPtr FakeEngine::submit(std::span<Request> requests, SubmitOptions /*options*/) {
  const c10::InferenceMode noAutograd;
  std::visit([this](const auto& request) { run(request); }, requests[0]);

  auto operation = std::make_shared<Operation>();
  if (const auto* transfer = std::get_if<Transfer>(requests.data())) {
    const auto& [outgoing, peer, tag, dtype, buffer] = *transfer;
    const int source = peer == kAnySource ? (epoch_.rank() + 1) % epoch_.size() : peer;
    operation = std::make_shared<transport::Message>(outgoing, source, tag, dtype, buffer);
  }
  const Epoch::Error ending = epoch_.status().endError();
  operation->finish(ending ? std::make_exception_ptr(*ending) : nullptr);
  return operation;
}

void FakeEngine::run(const Transfer& transfer) const {
  if (transfer.outgoing) return;
  hooks.beforeFakeData();
  viewOf(transfer.buffer).zero_();
}

void FakeEngine::run(const Collective& collective) const {
  using enum collectives::Kind;
  const collectives::Call& call = collective.call;
  const bool isRoot = call.root == epoch_.rank();
  // What every peer contributes for this rank is what this rank contributes for itself.
  const at::Tensor own = viewOf(call.sent.empty() ? call.own : call.sent[epoch_.rank()]);
  if ((call.kind == kBroadcast || call.kind == kScatter) && !isRoot) {
    hooks.beforeFakeData();
    // A broadcast keeps the tensor, because DDP broadcasts its weights and its buckets' layout.
    call.kind == kBroadcast ? replaceNanWithZero(own) : (void)own.zero_();
  } else if (!call.received.empty()) {
    deliver(own, call.received, collective.flat);
  } else if (call.kind == kAllReduce || call.kind == kReduceScatter ||
             (isRoot && call.kind != kBroadcast)) {
    deliver(reduced(own, call.reduction, epoch_.size()), {call.own});
  }
}

// A block of another size than `data` cannot have come from an identical call, and gets zeros.
void FakeEngine::deliver(const at::Tensor& data, const std::vector<Bytes>& blocks,
                         bool flat) const {
  const at::Tensor source = data.clone();  // It may be one of the blocks.
  if (flat) {
    const Bytes all(blocks[0].data(), blocks.size() * blocks[0].size());
    viewOf(all).view({std::ssize(blocks), source.numel()}).copy_(source);
    return;
  }
  for (const Bytes block : blocks) {
    const at::Tensor target = viewOf(block);
    target.numel() == source.numel() ? target.copy_(source) : target.zero_();
  }
}

at::Tensor FakeEngine::viewOf(Bytes buffer) const {
  const auto count = static_cast<int64_t>(buffer.size() / buffers_.dtype().itemsize());
  return tensorAt(buffer.data(), count, buffers_);
}

}  // namespace multiworld
