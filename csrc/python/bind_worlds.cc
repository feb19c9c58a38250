#include "base/timing.h"
#include "python/bindings.h"
#include "python/interpreter.h"
#include "torch/renumber.h"
#include "torch/stores.h"
#include "world/world.h"

namespace multiworld::python {
namespace {

// A given store, or a host and a port.
using Meeting = std::variant<std::pair<std::string, uint16_t>, c10::intrusive_ptr<c10d::Store>>;

// `interrupt` is None, or is called now and then and gives the join up by raising.
std::shared_ptr<World> createWorld(Options options, const Meeting& meeting,
                                   const std::string& interface, py::handle interrupt) {
  options.validate();
  const auto checkInterrupts = [interrupt] {
    checkSignals();
    if (interrupt.is_none()) return;
    const py::gil_scoped_acquire gil;
    interrupt();
  };
  const LookupLimit limit{deadlineIn(options.joinTimeout), checkInterrupts};
  const auto* address = std::get_if<0>(&meeting);
  StoreEndpoint point = explainingJoinErrors(options.name, [&] {
    return address != nullptr
               ? meetAt(address->first, address->second, options.rank == 0, interface, limit)
               : meetAt(std::get<1>(meeting), interface, limit);
  });
  options.ip = point.ip;
  return World::create(options, std::move(point.store), checkInterrupts);
}

std::optional<Arbiter> arbiterNamed(const std::string& name) {
  for (const Arbiter arbiter : {Arbiter::kStore, Arbiter::kMajority}) {
    if (name == nameOf(arbiter)) return arbiter;
  }
  return std::nullopt;
}

py::object errorOrNone(const control::EpochStatus::Error& error) {
  return error ? toPython(*error) : py::none();
}

void bindOptions(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def(py::init([](std::string name, int rank, int size, bool sharedMemory, double timeout,
                       double joinTimeout, double heartbeatTimeout, std::string secret,
                       std::string metadata, int minSize, const std::string& arbiter,
                       bool keepsRecord) {
             return Options{.name = std::move(name),
                            .rank = rank,
                            .size = size,
                            .sharedMemory = sharedMemory,
                            .timeout = fromSeconds(timeout),
                            .joinTimeout = fromSeconds(joinTimeout),
                            .heartbeatTimeout = fromSeconds(heartbeatTimeout),
                            .minSize = minSize,
                            .arbiter = arbiterNamed(arbiter),
                            .secret = std::move(secret),
                            .metadata = std::move(metadata),
                            .keepsRecord = keepsRecord};
           }),
           py::kw_only(), py::arg("name"), py::arg("rank"), py::arg("size"),
           py::arg("shared_memory"), py::arg("timeout"), py::arg("join_timeout"),
           py::arg("heartbeat_timeout"), py::arg("secret"), py::arg("note"),
           py::arg("min_size") = 1, py::arg("arbiter") = "auto", py::arg("keeps_record") = true);
}

// Once the epoch has ended, the question waits for the engine's lock.
template <auto kQuestion>
py::object askWithoutGil(const Epoch& epoch) {
  if (!epoch.status().ended()) return py::none();
  std::optional<ReleasedGil> released(std::in_place);
  const control::EpochStatus::Error error = (epoch.*kQuestion)();
  released.reset();
  return errorOrNone(error);
}

void bindEpoch(py::module_& module) {
  py::class_<Epoch, std::shared_ptr<Epoch>>(module, "Epoch")
      .def_property_readonly("number", [](const Epoch& epoch) { return epoch.view().epoch; })
      .def_property_readonly("rank", &Epoch::rank)
      .def_property_readonly("size", &Epoch::size)
      .def("members",
           [](const Epoch& epoch) {
             py::list members;
             for (const MemberInfo& info : epoch.view().members) {
               members.append(py::make_tuple(info.id, py::bytes(info.metadata)));
             }
             return members;
           })
      .def_property_readonly("waiting", [](const Epoch& epoch) { return epoch.status().waiting(); })
      .def("departed", [](const Epoch& epoch) { return epoch.status().departed(); })
      .def("error", askWithoutGil<&Epoch::breakage>)
      .def("ending", askWithoutGil<&Epoch::ending>)
      .def("abort", &Epoch::abort, WithoutGil())
      .def("link_failure", &Epoch::linkFailure, WithoutGil())
      .def("stats", [](const Epoch& epoch) {
        std::optional<ReleasedGil> released(std::in_place);
        const host::Stats stats = epoch.host().stats();
        released.reset();
        return py::dict(py::arg("operations") = stats.operations,
                        py::arg("collectives") = stats.collectives,
                        py::arg("bytes_sent") = stats.traffic.bytesSent,
                        py::arg("bytes_received") = stats.traffic.bytesReceived,
                        py::arg("transports") = stats.traffic.transports,
                        py::arg("recent_operations") = stats.recent);
      });
}

void bindWorld(py::module_& module) {
  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def_property_readonly("name", &World::name)
      .def_property_readonly("epoch", &World::epoch)
      .def_property_readonly("destroyed", &World::destroyed)
      .def("on_broken",
           [](World& world, py::object callback) {
             world.onBroken([held = shareAcrossThreads(std::move(callback))](const auto& error) {
               const py::gil_scoped_acquire gil;
               callUserCode(*held, py::make_tuple(toPython(error)));
             });
           })
      .def(
          "regroup",
          [](World& world, double timeout) { world.regroup(fromSeconds(timeout), checkSignals); },
          WithoutGil())
      .def_property_readonly(
          "timeout",
          [](const World& world) {
            const Duration timeout = world.timeout();
            return timeout == kForever
                       ? std::nullopt
                       : std::optional(std::chrono::duration<double>(timeout).count());
          })
      .def("abort", &World::abort, WithoutGil())
      .def("destroy", &World::destroy, WithoutGil());

  module.def("create_world", &createWorld, py::arg("options"), py::arg("store"),
             py::arg("interface"), py::arg("interrupt") = py::none(), WithoutGil());
  module.def("renumber", &renumber);
  module.def("create_world_alone", &World::createAlone, WithoutGil());
}

void bindExit(py::module_& module) {
  module.def(
      "leave_all",
      [] {
        if (Runtime* runtime = Runtime::existing()) runtime->leaveAll();
      },
      WithoutGil());
  module.def(
      "stop_callbacks",
      [] {
        if (Runtime* runtime = Runtime::existing()) {
          runtime->awaitStoreCleanups();  // A store may need the interpreter.
          runtime->callbacks.stop(deadlineIn(kExitTimeout));
        }
      },
      WithoutGil());
}

}  // namespace

void bindWorlds(py::module_& module) {
  bindOptions(module);
  bindEpoch(module);
  bindWorld(module);
  bindExit(module);
}

}  // namespace multiworld::python
