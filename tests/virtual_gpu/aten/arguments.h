#pragma once

// Turns the arguments of a call on a device into those of a CPU kernel.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "aten/tensors.h"

namespace virtual_gpu {

using torch::jit::Stack;

inline bool isWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

inline bool isGenerator(const c10::Argument& argument) {
  return argument.name() == "generator";
}

// The calling thread's autograd, autocast, modes and profiler must not see a kernel's inner calls.
inline void callCpuKernel(const c10::OperatorHandle& op, Stack& stack) {
  const c10::impl::ForceDispatchKeyGuard keys(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const c10::AutoGradMode noGradients(false);
  const at::DisableRecordFunctionGuard noRecords;
  op.callBoxed(stack);
}

// The device of the call. Other tensors may only be scalars or indices on the host.
inline c10::Device deviceOfCall(const c10::FunctionSchema& schema, const Stack& arguments,
                                bool& mixed) {
  std::optional<c10::Device> device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (arguments[i].isDevice()) device = arguments[i].toDevice();
    forEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) {
        mixed |= device.has_value() && device != tensor.device();
        device = tensor.device();
      } else {
        const bool listed = argument.name() == "indices" && arguments[i].isList();
        mixed |=
            isWritten(argument) || !(tensor.dim() == 0 || listed || argument.name() == "scalars");
      }
    });
  }
  return device.value_or(c10::Device(c10::kCUDA));
}

// Each call draws from a CPU generator that is seeded by the state of the CUDA generator.
inline at::Generator generatorFor(const c10::IValue& given, c10::Device device, bool capturing) {
  static std::atomic<uint64_t> captured = 0;
  if (capturing) return at::detail::createCPUGenerator(++captured);
  at::Generator generator =
      given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  const std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(generator.current_seed() + offset / 4 * 0x9e3779b97f4a7c15);
}

// Returns the arguments as a CPU kernel takes them. `tensorOf` also learns which ones are written.
inline Stack cpuArguments(const c10::FunctionSchema& schema, const Stack& arguments,
                          c10::function_ref<at::Tensor(const at::Tensor&, bool)> tensorOf,
                          c10::function_ref<at::Generator(const c10::IValue&)> generatorOf) {
  Stack made;
  made.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool written = isWritten(schema.arguments()[i]);
    if (isGenerator(schema.arguments()[i])) {
      made.emplace_back(generatorOf(arguments[i]));
    } else if (arguments[i].isDevice()) {
      made.emplace_back(c10::Device(c10::kCPU));
    } else {
      made.push_back(mapTensors(arguments[i], [&](const auto& t) { return tensorOf(t, written); }));
    }
  }
  return made;
}

// The argument that a result is, for operators that work in place or take `out`.
inline const c10::IValue* argumentReturned(const c10::FunctionSchema& schema, size_t result,
                                           const Stack& arguments) {
  const c10::AliasInfo* const alias = schema.returns()[result].alias_info();
  for (size_t i = 0; alias != nullptr && i < arguments.size(); ++i) {
    const c10::AliasInfo* const other = schema.arguments()[i].alias_info();
    if (other != nullptr && *other == *alias) return &arguments[i];
  }
  return nullptr;
}

}  // namespace virtual_gpu
