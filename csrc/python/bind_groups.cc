// Groups that are made otherwise than by meeting: fake ones, splits and merges.

#include "python/bindings.h"
#include "torch/fake_backend.h"
#include "torch/split.h"

namespace multiworld::python {
namespace {

c10::intrusive_ptr<c10d::Backend> splitInPython(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks, const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const py::gil_scoped_acquire gil;
  const double timeout = std::chrono::duration<double>(options->timeout).count();
  return py::module_::import("multiworld._core.subworlds")
      .attr("split")(parent, store, ranks, options->group_name, timeout, options)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

c10::intrusive_ptr<c10d::Backend> mergeInPython(
    const std::shared_ptr<World>& parent, const c10::intrusive_ptr<c10d::Store>& store, int rank,
    int size, const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const py::gil_scoped_acquire gil;
  const double timeout = std::chrono::duration<double>(options->timeout).count();
  return py::module_::import("multiworld._core.subworlds")
      .attr("merge")(parent, store, rank, size, options->group_name, timeout)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

void refuseObjectCollectives() {
  const py::gil_scoped_acquire gil;
  py::module_::import("multiworld._c10d.private.callers").attr("refuse_invented_objects")();
}

}  // namespace

void bindGroups(py::module_& module) {
  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<FakeBackend, c10::intrusive_ptr<FakeBackend>>(module, "FakeBackend", base)
      .def(py::init([](std::shared_ptr<World> world) {
        return c10::make_intrusive<FakeBackend>(std::move(world), refuseObjectCollectives);
      }))
      .def_property_readonly("world", &FakeBackend::world)
      .def_property_readonly("options", &FakeBackend::getBackendOptions)
      .def("get_error", &FakeBackend::getError)
      .def("_set_default_timeout", &FakeBackend::setTimeout);

  splitHook = splitInPython;
  mergeHook = mergeInPython;
}

}  // namespace multiworld::python
