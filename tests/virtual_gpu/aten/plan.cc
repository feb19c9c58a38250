#include "aten/plan.h"

#include <cmath>
#include <cstring>
#include <mutex>
#include <unordered_map>

namespace virtual_gpu {
namespace {

// A scalar's sign and number of bits, which decide whether a kernel refuses it.
int magnitudeOf(double scalar) {
  if (scalar == 0 || !std::isfinite(scalar)) return std::fpclassify(scalar) << 16;
  return (std::max(std::ilogb(scalar), 0) + 1) * (scalar < 0 ? -1 : 1);
}

void describe(const c10::IValue& value, bool roughly, std::string& key) {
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
    for (const c10::IValue& item : value.toListRef()) describe(item, roughly, key);
    key += ']';
  } else if (value.isInt()) {
    key += 'i';
    roughly ? add(magnitudeOf(value.toInt())) : add(value.toInt());
  } else if (value.isDouble()) {
    key += 'd';
    roughly ? add(magnitudeOf(value.toDouble())) : add(value.toDouble());
  } else if (value.isBool()) {
    key += value.toBool() ? 'y' : 'n';
  } else if (value.isString()) {
    key += '"' + value.toStringRef() + '"';
  } else {
    key += value.isComplexDouble() ? 'c' : '-';
  }
}

// All that the layouts of the outputs depend on. A scalar such as a learning rate changes with
// every step, so its exact value counts only where it gives a size.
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

bool areDense(const Stack& values) {
  bool dense = true;
  for (const c10::IValue& value : values) {
    forEachTensor(value, [&](const at::Tensor& tensor) {
      dense &= tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized();
    });
  }
  return dense;
}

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
  if (!areDense(stack)) return nullptr;
  auto plan = std::make_shared<Plan>();
  for (const at::Tensor& tensor : written) plan->written.emplace_back(tensor);
  for (const c10::IValue& result : stack) {
    plan->results.push_back(mapTensors(result, [](const at::Tensor& tensor) {
      return onCpuLike(tensor, {c10::Storage::use_byte_size_t(), 0, c10::DataPtr()});
    }));
  }
  return plan;
}

bool needsValues(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto isNumber = [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::NumberType::get()) ||
           *result.type() == *c10::BoolType::get();
  };
  if (!areDense(arguments) || std::ranges::any_of(op.schema().returns(), isNumber)) return true;
  if (op.schema().name() != "aten::index") return op.hasTag(at::Tag::dynamic_output_shape);
  bool masked = false;
  forEachTensor(arguments[1], [&](const at::Tensor& index) { masked |= index.itemsize() == 1; });
  return masked;
}

}  // namespace

std::shared_ptr<const Plan> planFor(const c10::OperatorHandle& op, const Stack& arguments) {
  if (needsValues(op, arguments)) return nullptr;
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

}  // namespace virtual_gpu
