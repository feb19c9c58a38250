#include "nccl/watchdog.h"
#include "python/bindings.h"
#include "torch/process_group.h"

namespace multiworld::python {
namespace {

using Group = ProcessGroupMultiWorld;

// Before 2.14, torch's split_group deep-copies a backend's options, but its own Options class does
// not support that.
struct CopyableOptions : c10d::Backend::Options {
  explicit CopyableOptions(const Options& options) : Options(options) {}
};

auto copyOf(const c10d::Backend::Options& options) {
  return c10::make_intrusive<CopyableOptions>(options);
}

GpuOptions gpuOptionsOf(py::handle settings, std::vector<uint64_t> globalRanks) {
  const py::object nccl = settings.attr("nccl");
  return {.stagedThroughHost = attribute<std::string>(settings, "transport") == "host",
          .allowsGraphs = attribute<bool>(settings, "cuda_graphs"),
          .blockingWait = attribute<bool>(nccl, "blocking_wait"),
          .timing = attribute<bool>(nccl, "timing"),
          .dropIn = attribute<bool>(settings, "drop_in"),
          .connectTimeout = fromSeconds(attribute<double>(settings, "join_timeout")),
          .globalRanks = std::move(globalRanks),
          .nccl = {.highPriority = attribute<bool>(nccl, "high_priority"),
                   .blocking = attribute<bool>(nccl, "blocking"),
                   .cgaClusterSize = attribute<int>(nccl, "cga_cluster_size"),
                   .minCTAs = attribute<int>(nccl, "min_ctas"),
                   .maxCTAs = attribute<int>(nccl, "max_ctas"),
                   .netName = attribute<std::string>(nccl, "net_name"),
                   .pxnEnabled = attribute<bool>(nccl, "relays")}};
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
  bindNccl(module);

  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<CopyableOptions, c10::intrusive_ptr<CopyableOptions>>(module, "BackendOptions",
                                                                   base.attr("Options"))
      .def("__deepcopy__",
           [](const CopyableOptions& options, py::handle /*memo*/) { return copyOf(options); });
  py::class_<Group, c10::intrusive_ptr<Group>>(module, "ProcessGroupMultiWorld", base)
      .def(py::init(
          [](std::shared_ptr<World> world, py::handle settings, std::vector<uint64_t> globalRanks) {
            return c10::make_intrusive<Group>(std::move(world),
                                              gpuOptionsOf(settings, std::move(globalRanks)));
          }))
      .def_property_readonly("world", &Group::world)
      .def(
          "abandon_batch", [](Group& group) { group.dispatcher().abandonBatch(); }, WithoutGil())
      .def("with_fixed_ranks", &Group::withFixedRanks)
      .def("transfer", &Group::transfer, WithoutGil())
      .def_property_readonly("options",
                             [](Group& group) { return copyOf(*group.getBackendOptions()); })
      .def("get_error", &Group::getError)
      .def("_set_default_timeout", &Group::setTimeout)
      .def_property_readonly("device",
                             [](Group& group) { return group.dispatcher().gpu().device(); })
      .def(
          "bind", [](Group& group, int device) { group.dispatcher().gpu().bind(device); },
          WithoutGil())
      .def(
          "connect", [](Group& group, bool wait) { group.dispatcher().gpu().connect(wait); },
          WithoutGil())
      .def(
          "synchronize",
          [](Group& group, std::chrono::milliseconds timeout) {
            group.dispatcher().synchronize(Deadline(timeout));
          },
          WithoutGil())
      // Torch calls this on the ranks that stay out of a new group. Every world creates its own
      // communicator, so they have nothing to do.
      .def("perform_nocolor_split", [](Group& /*group*/, const py::object& /*device*/) {});

  module.def(
      "cancel",
      [](c10d::Work& work) {
        auto* const ours = dynamic_cast<Work*>(&work);
        return ours != nullptr && ours->cancel();
      },
      WithoutGil());
}

}  // namespace multiworld::python
