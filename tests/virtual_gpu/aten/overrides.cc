// Chooses what runs in place of each of torch's CUDA kernels.

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <set>
#include <string_view>

#include "aten/composites.h"
#include "aten/launch.h"

namespace virtual_gpu {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;
using Names = std::set<std::string_view>;

// Torch's own versions of these launch no kernel themselves, and neither do its views.
const Names kKept = {"aten::empty",          "aten::empty_strided",  "aten::_efficientzerotensor",
                     "aten::resize_",        "aten::set_",           "aten::is_set_to",
                     "aten::is_pinned",      "aten::record_stream",  "aten::_local_scalar_dense",
                     "aten::_to_sparse",     "aten::_to_sparse_csr", "aten::_to_sparse_csc",
                     "aten::_to_sparse_bsr", "aten::_to_sparse_bsc"};

// These have no CUDA kernel to replace. The first would choose one by the device further down.
const Names kAdded = {"aten::convolution", "aten::_scaled_dot_product_flash_attention_for_cpu",
                      "aten::_scaled_dot_product_flash_attention_for_cpu_backward"};

// The operators on sparse tensors that launch kernels themselves.
const Names kSparse = {"aten::_coalesce",    "aten::add",         "aten::mul",
                       "aten::addmm",        "aten::addmm_",      "aten::bmm",
                       "aten::index_select", "aten::sparse_mask", "aten::_sparse_sum_backward"};

bool isView(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

bool isPlainCopy(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
         to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg() &&
         ((to.is_contiguous() && from.is_contiguous()) ||
          (to.strides() == from.strides() && to.is_non_overlapping_and_dense()));
}

// Torch's own copy_ does whatever cudaMemcpyAsync can, so its events and its care for pinned memory
// are the real ones. Like torch, this converts on one device and then copies between the two.
void copy(const c10::OperatorHandle& op, Stack* stack) {
  at::Tensor to = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor from = torch::jit::peek(*stack, 1, 3).toTensor();
  const bool nonBlocking = torch::jit::peek(*stack, 2, 3).toBool();
  if (isPlainCopy(to, from) || to.numel() == 0 || from._is_zerotensor()) {
    at::native::copy_(to, from, nonBlocking);
  } else if (to.device() == from.device()) {
    return launchOnStream(op, stack);
  } else {
    at::Tensor sent = at::empty(to.sizes(), to.options().device(from.device())).copy_(from);
    if (isPlainCopy(to, sent)) {
      at::native::copy_(to, sent, nonBlocking);
    } else {
      to.copy_(at::empty(to.sizes(), to.options()).copy_(sent, nonBlocking && to.is_cuda()));
    }
  }
  torch::jit::drop(*stack, 2);
}

// The CPU's kernels cannot turn half into float on the way.
void softmax(const c10::OperatorHandle& op, Stack* stack) {
  if (stack->back().toBool()) {
    c10::IValue& input = torch::jit::peek(*stack, 0, 3);
    input = input.toTensor().to(at::kFloat);
    stack->back() = false;
  }
  launchOnStream(op, stack);
}

void softmaxBackward(const c10::OperatorHandle& op, Stack* stack) {
  const at::ScalarType wanted = stack->back().toScalarType();
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  launchOnStream(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

// The CPU differentiates this step by step, and has no kernel for its fused backward.
void rmsNorm(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

void refuse(const c10::OperatorHandle& op, Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "the virtual GPU cannot run ", op.operator_name(),
                              ", which has no CPU kernel");
}

template <c10::BoxedKernel::BoxedKernelFunction* Kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Kernel>();
}

std::optional<torch::CppFunction> denseKernelFor(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (op.schema().overload_name().empty()) {
    if (name == "aten::copy_") return boxed<copy>();
    if (name == "aten::native_dropout") return torch::CppFunction(dropout);
    if (name == "aten::_scaled_dot_product_efficient_attention")
      return torch::CppFunction(attention);
    if (name == "aten::_scaled_dot_product_efficient_attention_backward") {
      return torch::CppFunction(attentionBackward);
    }
    if (name == "aten::batch_norm_stats") return torch::CppFunction(batchNormStats);
    if (name == "aten::batch_norm_gather_stats_with_counts")
      return torch::CppFunction(batchNormGatherStats);
    if (name == "aten::batch_norm_elemt") return torch::CppFunction(batchNormElements);
    if (name == "aten::batch_norm_backward_reduce")
      return torch::CppFunction(batchNormBackwardSums);
    if (name == "aten::batch_norm_backward_elemt")
      return torch::CppFunction(batchNormBackwardElements);
    if (name == "aten::_softmax" || name == "aten::_log_softmax") return boxed<softmax>();
    if (name.ends_with("softmax_backward_data") && op.hasKernelForDispatchKey(DispatchKey::CUDA)) {
      return boxed<softmaxBackward>();
    }
    if (kAdded.contains(name)) return boxed<launchOnStream>();
  }
  if (!op.hasKernelForDispatchKey(DispatchKey::CUDA)) return {};
  if (kKept.contains(name) || isView(op.schema())) return {};
  for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CompositeExplicitAutograd,
                                DispatchKey::CompositeExplicitAutogradNonFunctional,
                                DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return boxed<launchOnStream>();
  }
  return boxed<refuse>();
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

extern "C" void virtualGpuOverrideKernels() {
  Silence silence;  // Torch warns when a kernel is overridden.
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  const auto libraryFor = [](DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  static torch::Library& dense = *libraryFor(DispatchKey::CUDA);
  static torch::Library& sparse = *libraryFor(DispatchKey::SparseCUDA);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const std::string text = c10::toString(name);
    if (auto kernel = denseKernelFor(*op)) dense.impl(text.c_str(), std::move(*kernel));
    if (kSparse.contains(name.name) && op->hasKernelForDispatchKey(DispatchKey::SparseCUDA)) {
      sparse.impl(text.c_str(), boxed<runOnHost>());
    }
  }
  static torch::Library& autograd = *libraryFor(DispatchKey::AutogradCUDA);
  autograd.impl("_fused_rms_norm", boxed<rmsNorm>());
  at::globalContext().setUserEnabledCuDNN(false);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(chooseAttention);
}

}  // namespace virtual_gpu
