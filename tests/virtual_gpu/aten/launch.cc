#include "aten/launch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <shared_mutex>
#include <unordered_map>

#include "aten/tensors.h"
#include "cuda/knobs.h"

extern "C" const char* cudaGetErrorString(int error);
extern "C" int cudaGetLastError();

namespace virtual_gpu {
namespace {

using torch::jit::Stack;

bool isWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool isGenerator(const c10::Argument& argument) {
  return argument.name() == "generator";
}

// The calling thread's autograd, autocast, modes and profiler must not see a kernel's inner calls.
void callCpuKernel(const c10::OperatorHandle& op, Stack& stack) {
  const c10::impl::ForceDispatchKeyGuard keys(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const c10::AutoGradMode noGradients(false);
  const at::DisableRecordFunctionGuard noRecords;
  op.callBoxed(stack);
}

// The device of the call. Other tensors may only be scalars or indices on the host.
c10::Device deviceOfCall(const c10::FunctionSchema& schema, const Stack& arguments, bool& mixed) {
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
at::Generator generatorFor(const c10::IValue& given, c10::Device device, bool capturing) {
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
Stack cpuArguments(const c10::FunctionSchema& schema, const Stack& arguments,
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
const c10::IValue* argumentReturned(const c10::FunctionSchema& schema, size_t result,
                                    const Stack& arguments) {
  const c10::AliasInfo* const alias = schema.returns()[result].alias_info();
  for (size_t i = 0; alias != nullptr && i < arguments.size(); ++i) {
    const c10::AliasInfo* const other = schema.arguments()[i].alias_info();
    if (other != nullptr && *other == *alias) return &arguments[i];
  }
  return nullptr;
}

void describe(const c10::IValue& value, bool typeOnly, std::string& key) {
  const auto add = [&key](const auto& field) {
    key.append(reinterpret_cast<const char*>(&field), sizeof field);
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key += tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 'w' : 't';
    add(tensor.scalar_type());
    add(static_cast<char>(tensor.dim()));
    for (const int64_t size : tensor.sizes()) add(size);
    for (const int64_t stride : tensor.strides()) add(stride);
  } else if (value.isList()) {
    key += '[';
    for (const c10::IValue& item : value.toListRef()) describe(item, typeOnly, key);
    key += ']';
  } else if (value.isInt()) {
    key += 'i';
    if (!typeOnly) add(value.toInt());
  } else if (value.isDouble()) {
    key += 'd';
    if (!typeOnly) add(value.toDouble());
  } else if (value.isBool()) {
    key += value.toBool() ? 'y' : 'n';
  } else if (value.isString()) {
    key += '"' + value.toStringRef() + '"';
  } else {
    key += value.isComplexDouble() ? 'c' : '-';
  }
}

// All that the layouts of the outputs depend on. The values of scalars, such as a learning rate,
// are left out wherever they do not give a size.
std::string signatureOf(const c10::FunctionSchema& schema, const Stack& arguments) {
  std::string key = schema.name() + schema.overload_name();
  const bool isRange = schema.name().ends_with("range");
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool isScalar = argument.type()->kind() == c10::TypeKind::NumberType ||
                          argument.name() == "scalars" || argument.name() == "lr";
    describe(arguments[i], isScalar && !isRange, key);
  }
  key += static_cast<char>(c10::get_default_dtype_as_scalartype());
  return key;
}

// What a call makes. Its tensors have a layout and no memory.
struct Plan {
  std::vector<Layout> written;
  Stack results;
};

// Runs the CPU kernel on tensors full of `byte`. Meta kernels cannot serve instead: many are
// written in Python, and their strides and errors differ from the CPU's.
std::shared_ptr<const Plan> rehearse(const c10::OperatorHandle& op, const Stack& arguments,
                                     int byte) {
  std::vector<at::Tensor> written;
  const auto scratch = [&](const at::Tensor& tensor, bool isOutput) {
    if (!tensor.is_cuda()) return tensor;
    at::Tensor made = scratchLike(tensor);
    if (made.numel() > 0) std::memset(made.mutable_data_ptr(), byte, spanOf(made));
    if (isOutput) written.push_back(made);
    return made;
  };
  Stack stack = cpuArguments(op.schema(), arguments, scratch,
                             [](const auto&) { return at::detail::createCPUGenerator(); });
  try {
    callCpuKernel(op, stack);
  } catch (const std::exception&) {
    return nullptr;
  }
  auto plan = std::make_shared<Plan>();
  for (const at::Tensor& tensor : written) plan->written.emplace_back(tensor);
  for (const c10::IValue& result : stack) {
    plan->results.push_back(mapTensors(result, [](const at::Tensor& tensor) {
      return onCpuLike(tensor, {c10::Storage::use_byte_size_t(), 0, c10::DataPtr()});
    }));
  }
  return plan;
}

// Null if the arguments are wrong, or if the kernel accepts only some values.
std::shared_ptr<const Plan> planFor(const c10::OperatorHandle& op, const Stack& arguments) {
  constexpr size_t kMostPlans = 50'000;
  static std::mutex mutex;
  static auto& plans = *new std::unordered_map<std::string, std::shared_ptr<const Plan>>;
  std::string signature = signatureOf(op.schema(), arguments);
  std::unique_lock lock(mutex);
  if (const auto known = plans.find(signature); known != plans.end()) return known->second;
  lock.unlock();
  // Zero is the safest index, and the only value that a divisor must not have.
  std::shared_ptr<const Plan> plan = rehearse(op, arguments, 0);
  if (!plan) plan = rehearse(op, arguments, 1);
  lock.lock();
  if (plans.size() == kMostPlans) plans.clear();
  if (plan) plans.emplace(std::move(signature), plan);
  return plan;
}

bool needsValues(const c10::OperatorHandle& op, const Stack& arguments) {
  bool sparse = false;
  for (const c10::IValue& argument : arguments) {
    forEachTensor(argument, [&](const at::Tensor& t) { sparse |= t.layout() != c10::kStrided; });
  }
  if (sparse || op.hasTag(at::Tag::data_dependent_output)) return true;
  if (op.schema().name() != "aten::index") return op.hasTag(at::Tag::dynamic_output_shape);
  bool masked = false;
  forEachTensor(arguments[1], [&](const at::Tensor& index) { masked |= index.itemsize() == 1; });
  return masked;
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
  const auto plan = needsValues(op, arguments) ? nullptr : planFor(op, arguments);
  if (!plan) {
    restore();
    return runOnHost(op, stack);
  }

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
    runKernel(op, inputs, outputs);
  };
  ++knobs.torch_kernels;
  const Error error = launch(stream, std::move(work));
  if (error != kOk) cudaGetLastError();
  TORCH_CHECK(error == kOk, "CUDA error: ", cudaGetErrorString(error));
}

}  // namespace virtual_gpu
