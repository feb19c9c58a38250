// The function behind World.all_reduce.

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings.h"
#include "torch/process_group.h"

namespace multiworld::python {
namespace {

// Up to this size a collective takes microseconds, and keeps the GIL unless a peer is late. No
// other thread can then free the tensor's memory, so it needs no StorageGuard.
constexpr size_t kMaxBytesWithGil = 256 * kKiB;

// Returns false, having done nothing, if torch's layers have a part in this call.
bool tryAllReduce(ProcessGroupMultiWorld& group, py::handle object, py::handle opObject) {
  if (!THPVariable_CheckExact(object.ptr()) || at::impl::torch_function_mode_enabled()) {
    return false;
  }
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  py::detail::make_caster<c10d::ReduceOp::RedOpType> caster;
  if (!ProcessGroupMultiWorld::isDirectlyReducible(tensor) || !caster.load(opObject, false)) {
    return false;
  }
  const auto op = py::detail::cast_op<c10d::ReduceOp::RedOpType>(caster);
  if (op == c10d::ReduceOp::PREMUL_SUM) return false;

  if (tensor.nbytes() > kMaxBytesWithGil) {
    const ReleasedGil released;
    group.allReduceSynchronous(tensor, op)->wait();
  } else if (const auto work = group.allReduceDirectly(tensor, op)) {
    const ReleasedGil released;
    work->wait();
  }
  return true;
}

}  // namespace

void bindDirectCalls(py::module_& module) {
  // A function that holds its backend is quicker to call than a method. `batches` is torch's table
  // of the groups that are inside a _coalescing_manager.
  module.def("direct_all_reduce",
             [](c10::intrusive_ptr<ProcessGroupMultiWorld> group, py::dict batches) {
               return py::cpp_function([group = std::move(group), batches = std::move(batches)](
                                           py::handle tensor, py::handle op) {
                 return batches.empty() && tryAllReduce(*group, tensor, op);
               });
             });
}

}  // namespace multiworld::python
