#include "include/multiworld/python.h"
#include "python/bindings.h"
#include "python/interpreter.h"
#include "torch/errors.h"
#include "torch/fake_backend.h"
#include "torch/split.h"

namespace multiworld::python {
namespace {

// What a user's extension holds.
class PublicWorld final : public mw::World {
 public:
  PublicWorld(std::shared_ptr<multiworld::World> world,
              c10::intrusive_ptr<c10d::ProcessGroup> group)
      : world_(std::move(world)), group_(std::move(group)) {}

  std::string name() const override { return world_->name(); }
  int rank() const override { return world_->epoch()->rank(); }
  int size() const override { return world_->epoch()->size(); }
  uint64_t epoch() const override { return world_->epoch()->view().epoch; }
  c10::intrusive_ptr<c10d::ProcessGroup> group() const override { return group_; }
  void abort(const std::string& reason) override { world_->abort(reason); }

  std::optional<mw::BrokenWorldError> error() const override {
    const auto broken = world_->epoch()->fate().breakage();
    if (!broken) return std::nullopt;
    return BrokenWorldError(*broken);
  }

 private:
  const std::shared_ptr<multiworld::World> world_;
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

py::capsule makeCapsule(std::shared_ptr<World> world,
                        c10::intrusive_ptr<c10d::ProcessGroup> group) {
  auto held = std::make_unique<mw::WorldPtr>(
      std::make_shared<PublicWorld>(std::move(world), std::move(group)));
  return {held.release(), mw::detail::kCapsuleName,
          +[](void* pointer) { delete static_cast<mw::WorldPtr*>(pointer); }};
}

// An extension may throw the copy that mw::World::error() gave it.
void translatePublic(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const mw::BrokenWorldError& error) {
    const py::tuple arguments =
        py::make_tuple(error.what_without_backtrace(), error.world, error.epoch,
                       py::tuple(py::cast(error.ranks)), error.cause);
    PyErr_SetObject(py::module_::import("multiworld._errors").attr("BrokenWorldError").ptr(),
                    arguments.ptr());
  }
}

c10::intrusive_ptr<c10d::Backend> splitInPython(const std::shared_ptr<World>& parent,
                                                const c10::intrusive_ptr<c10d::Store>& store,
                                                const std::vector<int>& ranks,
                                                const c10d::Backend::Options& options) {
  const py::gil_scoped_acquire gil;
  const double timeout = std::chrono::duration<double>(options.timeout).count();
  return py::module_::import("multiworld._parts")
      .attr("split")(parent, store, ranks, options.group_name, timeout)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

void refuseObjectCollectives() {
  const py::gil_scoped_acquire gil;
  py::module_::import("multiworld._torch_private.callers").attr("refuse_invented_objects")();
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

  module.def("share_fate", &shareFate, WithoutGil());
  module.def("make_capsule", &makeCapsule);
  py::register_exception_translator(translatePublic);
  splitHook = splitInPython;
}

}  // namespace multiworld::python
