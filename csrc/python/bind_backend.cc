#include "python/bindings.h"
#include "torch/process_group.h"

namespace multiworld::python {

void bindBackend(py::module_& module) {
  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<ProcessGroupMultiWorld, c10::intrusive_ptr<ProcessGroupMultiWorld>>(
      module, "ProcessGroupMultiWorld", base)
      .def(py::init<std::shared_ptr<World>>())
      .def_property_readonly("world", &ProcessGroupMultiWorld::world)
      .def_property_readonly("options", &ProcessGroupMultiWorld::getBackendOptions)
      .def("get_error", &ProcessGroupMultiWorld::getError)
      .def("_set_default_timeout", &ProcessGroupMultiWorld::setTimeout);

  module.def(
      "cancel", [](c10d::Work& work) { return dynamic_cast<HostWork&>(work).cancel(); },
      WithoutGil());
}

}  // namespace multiworld::python
