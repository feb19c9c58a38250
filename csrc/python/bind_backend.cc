#include "nccl/watchdog.h"
#include "python/bindings.h"
#include "torch/fake_backend.h"
#include "torch/process_group.h"

namespace multiworld::python {
namespace {

using Group = ProcessGroupMultiWorld;

// Before 2.14, torch's split_group deep-copies a backend's options, which its own base class
// cannot.
struct CopyableOptions : c10d::Backend::Options {
  explicit CopyableOptions(const Options& options) : Options(options) {}
};

auto copyOf(const c10d::Backend::Options& options) {
  return c10::make_intrusive<CopyableOptions>(options);
}

void bindGpuOptions(py::module_& module) {
  py::class_<GpuOptions>(module, "GpuOptions")
      .def(py::init([](bool staged, bool graphs, bool blockingWait, bool timing, bool dropIn,
                       double connectTimeout, std::vector<uint64_t> globalRanks, bool highPriority,
                       bool blocking, bool relays, int cgaClusterSize, int minCtas, int maxCtas,
                       std::string netName) {
             return GpuOptions{staged,
                               graphs,
                               blockingWait,
                               timing,
                               dropIn,
                               fromSeconds(connectTimeout),
                               std::move(globalRanks),
                               {highPriority, blocking, cgaClusterSize, minCtas, maxCtas,
                                std::move(netName), relays}};
           }),
           py::kw_only(), py::arg("staged"), py::arg("graphs"), py::arg("blocking_wait"),
           py::arg("timing"), py::arg("drop_in"), py::arg("connect_timeout"),
           py::arg("global_ranks"), py::arg("high_priority"), py::arg("blocking"),
           py::arg("relays"), py::arg("cga_cluster_size"), py::arg("min_ctas"), py::arg("max_ctas"),
           py::arg("net_name"));
}

void bindNccl(py::module_& module) {
  module.def("load_nccl", [] {
    const nccl::Nccl& library = nccl::Nccl::get();
    return std::pair(library.path, nccl::describeVersion(library.version));
  });
  module.def("load_cuda", [](const std::string& instead) { return nccl::Cuda::get(instead).path; });
  module.def(
      "stop_nccl",
      [] {
        if (nccl::Watchdog* watchdog = nccl::Watchdog::existing()) watchdog->stop();
      },
      WithoutGil());
}

}  // namespace

void bindBackend(py::module_& module) {
  bindGpuOptions(module);
  bindNccl(module);

  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<CopyableOptions, c10::intrusive_ptr<CopyableOptions>>(module, "BackendOptions",
                                                                   base.attr("Options"))
      .def("__deepcopy__",
           [](const CopyableOptions& options, py::handle /*memo*/) { return copyOf(options); });
  py::class_<ProcessGroupMultiWorld, c10::intrusive_ptr<ProcessGroupMultiWorld>>(
      module, "ProcessGroupMultiWorld", base)
      .def(py::init<std::shared_ptr<World>, GpuOptions>())
      .def_property_readonly("world", &ProcessGroupMultiWorld::world)
      .def(
          "abandon_batch", [](Group& group) { group.dispatcher().abandonBatch(); }, WithoutGil())
      .def("with_fixed_ranks", &Group::withFixedRanks)
      .def("transfer", &Group::transfer, WithoutGil())
      .def_property_readonly("options",
                             [](Group& group) { return copyOf(*group.getBackendOptions()); })
      .def("get_error", &ProcessGroupMultiWorld::getError)
      .def("_set_default_timeout", &ProcessGroupMultiWorld::setTimeout)
      .def_property_readonly("device", [](Group& group) { return group.dispatcher().device(); })
      .def(
          "bind", [](Group& group, int device) { group.dispatcher().bind(device); }, WithoutGil())
      .def(
          "connect", [](Group& group, bool wait) { group.dispatcher().connect(wait); },
          WithoutGil())
      .def(
          "synchronize",
          [](Group& group, std::chrono::milliseconds timeout) {
            group.dispatcher().synchronize(Deadline(timeout));
          },
          WithoutGil())
      // Torch calls this on those who stay out of a new group. Every world has a communicator of
      // its own, so they have no part to play.
      .def("perform_nocolor_split", [](Group& /*group*/, const py::object& /*device*/) {});

  py::class_<FakeBackend, c10::intrusive_ptr<FakeBackend>>(module, "FakeBackend", base)
      .def(py::init<std::shared_ptr<World>>())
      .def_property_readonly("world", &FakeBackend::world)
      .def_property_readonly("options", &FakeBackend::getBackendOptions)
      .def("get_error", &FakeBackend::getError)
      .def("_set_default_timeout", &FakeBackend::setTimeout);

  module.def(
      "cancel",
      [](c10d::Work& work) {
        auto* const host = dynamic_cast<HostWork*>(&work);
        return host != nullptr && host->cancel();
      },
      WithoutGil());
}

}  // namespace multiworld::python
