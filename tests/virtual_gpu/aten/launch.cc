#include "aten/launch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <shared_mutex>

#include "aten/plan.h"
#include "cuda/knobs.h"

extern "C" const char* cudaGetErrorString(int error);
extern "C" int cudaGetLastError();

namespace virtual_gpu {
namespace {

// A CPU kernel cannot tell, since each alias has a storage of its own.
void refusePartialOverlap(const c10::OperatorHandle& op, const Stack& arguments) {
  if (!op.hasTag(at::Tag::pointwise) && op.schema().name() != "aten::copy_") return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!isWritten(op.schema().arguments()[i]) || !arguments[i].isTensor()) continue;
    for (const c10::IValue& other : arguments) {
      forEachTensor(other, [&](const at::Tensor& input) {
        at::assert_no_partial_overlap(arguments[i].toTensor(), input);
      });
    }
  }
}

// No kernel may run while the exiting process destroys torch's static objects.
auto& running = *new std::shared_mutex;
std::atomic<bool> exiting = false;

void stopKernelsAtExit() {
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    exiting = true;
    if (getpid() == owner) const std::lock_guard lock(running);
  });
}

void runKernel(const c10::OperatorHandle& op, Stack stack, const Stack& outputs) {
  const std::shared_lock lock(running);
  if (exiting) return;
  const c10::InferenceMode mode;  // The aliases may have been made in that mode, on another thread.
  try {
    callCpuKernel(op, stack);
    for (size_t i = 0; i < outputs.size(); ++i) {
      c10::SmallVector<at::Tensor, 4> made;
      forEachTensor(stack[i], [&](const at::Tensor& tensor) { made.push_back(tensor); });
      const at::Tensor* next = made.begin();
      forEachTensor(outputs[i], [&](const at::Tensor& output) {
        TORCH_CHECK(next != made.end() && next->sizes() == output.sizes(),
                    "the shape of its result depends on its data");
        output.copy_(*next++);
      });
    }
  } catch (const std::exception& error) {
    const auto* const known = dynamic_cast<const c10::Error*>(&error);
    std::fprintf(stderr, "virtual GPU: the kernel %s failed: %s\n", op.schema().name().c_str(),
                 known != nullptr ? known->what_without_backtrace() : error.what());
    knobs.cuda_failed = kAssertion;
  }
}

Stream* currentStream(c10::Device device) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device);
  return streamOf(stream.native_handle(), stream.device_index());
}

}  // namespace

void runOnHost(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  bool mixed = false;
  const c10::Device device = deviceOfCall(schema, arguments, mixed);
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  const auto download = [&](const at::Tensor& tensor, bool isOutput) {
    if (!tensor.is_cuda()) return tensor;
    at::Tensor copy = tensor.cpu();
    if (isOutput) written.emplace_back(tensor, copy);
    return copy;
  };
  Stack results = cpuArguments(schema, arguments, download, [&](const c10::IValue& given) {
    return generatorFor(given, device, false);
  });
  callCpuKernel(op, results);
  for (const auto& [tensor, copy] : written) {
    if (!tensor.is_sparse() && tensor.sizes() != copy.sizes()) tensor.resize_(copy.sizes());
    tensor.copy_(copy);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::IValue* const same = argumentReturned(schema, i, arguments);
    const auto upload = [&](const at::Tensor& result) { return result.to(device); };
    stack->push_back(same != nullptr ? *same : mapTensors(results[i], upload));
  }
}

void launchOnStream(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto restore = [&] { stack->insert(stack->end(), arguments.begin(), arguments.end()); };
  bool mixed = false;
  c10::Device device = deviceOfCall(schema, arguments, mixed);
  if (mixed && schema.name().starts_with("aten::_foreach_")) {
    // The CPU's version of these is a loop that calls an operator for each tensor.
    restore();
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  TORCH_CHECK(!mixed, "Expected all tensors to be on the same device, but ", schema.name(),
              " got some on ", device, " and some elsewhere");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::DeviceGuard guard(device);
  device = guard.current_device();
  const auto plan = planFor(op, arguments);
  if (!plan) {
    restore();
    return runOnHost(op, stack);
  }

  refusePartialOverlap(op, arguments);
  Stream* const stream = currentStream(device);
  Work work{.name = schema.name().c_str(), .run = {}, .isKernel = true};
  auto layout = plan->written.begin();
  const auto pass = [&](const at::Tensor& tensor, bool isOutput) {
    if (!tensor.is_cuda()) {
      at::Tensor copy = scratchLike(tensor);
      if (copy.numel() > 0) std::memcpy(copy.data_ptr(), tensor.const_data_ptr(), spanOf(copy));
      return copy;
    }
    if (isOutput && tensor.sizes() != c10::IntArrayRef(layout++->sizes)) {
      tensor.resize_(std::prev(layout)->sizes);
    }
    at::Tensor alias = aliasOf(tensor);
    addAccesses(alias, isOutput, work.accesses);
    return alias;
  };
  Stack inputs = cpuArguments(schema, arguments, pass, [&](const c10::IValue& given) {
    return generatorFor(given, device, isCapturing(stream));
  });

  Stack outputs(plan->results.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const c10::IValue* const same = argumentReturned(schema, i, arguments)) {
      stack->push_back(*same);
      continue;
    }
    stack->push_back(mapTensors(plan->results[i], [&](const at::Tensor& like) {
      const auto options = like.options().device(device);
      const at::Tensor made = at::empty_strided(like.sizes(), like.strides(), options);
      addAccesses(made, true, work.accesses);
      return made;
    }));
    outputs[i] = mapTensors(stack->back(), aliasOf);
  }

  stopKernelsAtExit();
  work.run = [op, inputs = std::move(inputs), outputs = std::move(outputs)] {
    // MKL's thread count is per thread, and a matrix product rounds differently with another one.
    at::internal::lazy_init_num_threads();
    runKernel(op, inputs, outputs);
  };
  ++knobs.torch_kernels;
  const Error error = launch(stream, std::move(work));
  if (error != kOk) cudaGetLastError();
  TORCH_CHECK(error == kOk, "CUDA error: ", cudaGetErrorString(error));
}

}  // namespace virtual_gpu
