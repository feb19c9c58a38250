#include "base/timing.h"
#include "python/bindings.h"
#include "python/interpreter.h"
#include "python/python_stores.h"
#include "torch/renumber.h"
#include "torch/stores.h"
#include "world/world.h"

namespace multiworld::python {
namespace {

// A store, or the host and port of a TCP store.
using StoreSpec = std::variant<std::pair<std::string, uint16_t>, c10::intrusive_ptr<c10d::Store>>;

std::optional<Arbiter> arbiterNamed(const std::string& name) {
  for (const Arbiter arbiter : {Arbiter::kStore, Arbiter::kMajority}) {
    if (name == nameOf(arbiter)) return arbiter;
  }
  return std::nullopt;
}

// Without a store, the world is fake. `interrupt` is None, or is called periodically and cancels
// the join by raising.
std::shared_ptr<World> createWorld(std::string name, int rank, int size,
                                   const std::optional<StoreSpec>& store, py::handle settings,
                                   py::handle joining, std::string metadata, bool keepsRecord,
                                   py::handle interrupt) {
  Options options{.name = std::move(name),
                  .rank = rank,
                  .size = size,
                  .sharedMemory = attribute<bool>(settings, "shares_memory"),
                  .timeout = fromSeconds(attribute<double>(settings, "timeout")),
                  .joinTimeout = fromSeconds(attribute<double>(settings, "join_timeout")),
                  .heartbeatTimeout = fromSeconds(attribute<double>(settings, "heartbeat_timeout")),
                  .minSize = attribute<int>(settings, "min_size"),
                  .arbiter = arbiterNamed(attribute<std::string>(settings, "arbiter")),
                  .secret = attribute<std::string>(settings, "secret"),
                  .metadata = std::move(metadata),
                  .label = attribute<std::string>(settings, "label"),
                  .keepsRecord = keepsRecord,
                  .stated = {attribute<int>(joining, "max_size"),
                             attribute<std::optional<bool>>(settings, "keep_ranks")},
                  .settle = fromSeconds(attribute<double>(joining, "settle")),
                  .spareOrder = attribute<uint64_t>(joining, "order")};
  const net::NetworkSettings network = networkSettingsOf(settings.attr("network"));
  const ReleasedGil released;
  if (!store) return World::createFake(options);

  options.validate();  // Before rank 0 starts hosting a store.
  const auto checkInterrupts = [interrupt] {
    checkSignals();
    if (interrupt.is_none()) return;
    const py::gil_scoped_acquire gil;
    interrupt();
  };
  const Time start = options.joinStart.emplace(Clock::now());
  const net::LookupLimit limit{later(start, options.joinTimeout), checkInterrupts, options.name};
  const auto* address = std::get_if<0>(&*store);
  StoreEndpoint endpoint = withJoinErrors(options.name, [&] {
    Runtime::get();  // A wait for DNS is logged, which takes the runtime's callback threads.
    return address != nullptr
               ? openStore(address->first, address->second, options.rank == 0, network, limit)
               : openStore(std::get<1>(*store), network, limit);
  });
  options.ip = endpoint.local.ip;
  options.listen = endpoint.local.listen;
  return World::create(options, std::move(endpoint.store), checkInterrupts);
}

// Once the epoch has ended, these getters wait for the engine's lock, so they run without the GIL.
template <auto kGetter>
py::object errorOrNone(const Epoch& epoch) {
  if (!epoch.status().ended()) return py::none();
  std::optional<ReleasedGil> released(std::in_place);
  const control::EpochStatus::Error error = (epoch.*kGetter)();
  released.reset();
  return error ? toPython(*error) : py::none();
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
      .def("label", [](const Epoch& epoch, int rank) { return epoch.view().labelOf()(rank); })
      .def("with_labels", [](const Epoch& epoch,
                             const std::string& text) { return epoch.view().withLabels(text); })
      .def_property_readonly("waiting", [](const Epoch& epoch) { return epoch.status().waiting(); })
      .def("departed", [](const Epoch& epoch) { return epoch.status().departed(); })
      .def("error", errorOrNone<&Epoch::revokeError>)
      .def("ending", errorOrNone<&Epoch::endError>)
      .def("abort", &Epoch::abort, WithoutGil())
      .def_property_readonly(
          "is_broken", [](const Epoch& epoch) { return epoch.status().revokeError() != nullptr; })
      .def_property_readonly("step",
                             [](const Epoch& epoch) { return epoch.session().program().step(); })
      .def("set_step",
           [](const Epoch& epoch, int64_t step) { epoch.session().program().setStep(step); })
      .def("set_busy",
           [](const Epoch& epoch, bool isBusy) { epoch.session().program().setBusy(isBusy); })
      .def("stats", [](const Epoch& epoch) {
        std::optional<ReleasedGil> released(std::in_place);
        const host::Stats stats = epoch.host().stats();
        std::map<int, double> waitedFor;
        for (const auto& [rank, total] : epoch.session().waits().totals()) {
          waitedFor[rank] = std::chrono::duration<double>(total).count();
        }
        released.reset();
        return py::dict(
            py::arg("operations") = stats.operations, py::arg("collectives") = stats.collectives,
            py::arg("bytes_sent") = stats.traffic.bytesSent,
            py::arg("bytes_received") = stats.traffic.bytesReceived,
            py::arg("transports") = stats.traffic.transports, py::arg("waited_for") = waitedFor,
            py::arg("recent_operations") = stats.recent);
      });
}

void bindWorld(py::module_& module) {
  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def_property_readonly("name", &World::name)
      .def_property_readonly("epoch", &World::epoch)
      .def_property_readonly("destroyed", &World::destroyed)
      .def_property_readonly("was_spare", &World::wasSpare)
      .def_property_readonly(
          "max_size", [](const World& world) { return world.epoch()->view().config.maxSize; })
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
      .def(
          "watch_stalls",
          [](World& world, double timeout, double warnAfter) {
            world.watchStalls({fromSeconds(timeout), fromSeconds(warnAfter)});
          },
          WithoutGil())
      .def("set_paused", &World::setPaused)
      .def("exclude", &World::exclude, WithoutGil())
      .def("excluded", &World::excluded, WithoutGil())
      .def("add_child", &World::addChild, WithoutGil())
      .def("abort", &World::abort, WithoutGil())
      .def("destroy", &World::destroy, WithoutGil());
}

}  // namespace

void bindWorlds(py::module_& module) {
  bindEpoch(module);
  bindWorld(module);
  module.def("create_world", &createWorld);
  module.def("renumber", &renumber);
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
        stopStoreCalls();
      },
      WithoutGil());
}

}  // namespace multiworld::python
