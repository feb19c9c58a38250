// Bindings for stores and addresses, used by `connect_store` and the command line.

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/thread.h"
#include "io/address.h"
#include "io/interfaces.h"
#include "io/seccomp.h"
#include "io/shared_memory.h"
#include "python/bindings.h"
#include "python/interpreter.h"
#include "python/python_stores.h"
#include "store/server_address.h"
#include "store/tcp_store_client.h"
#include "store/world_record.h"
#include "torch/file_store.h"
#include "torch/store_keepalive.h"
#include "torch/stores.h"

namespace multiworld::python {
namespace {

std::vector<std::string> keysOf(c10d::Store& store) {
  const ReleasedGil released;
  const auto listed = listFrom(store, "list_keys");
  return listed ? *listed : store.listKeys();
}

// Torch's own binding holds the GIL, and cannot list a store that has a key that is not UTF-8.
py::list listKeys(c10d::Store& store) {
  py::list keys;
  for (const std::string& key : keysOf(store)) keys.append(py::bytes(key));
  return keys;
}

// Returns the key and value of every world record.
py::list readRecords(c10d::Store& store) {
  const std::string none(store::kNoValue);
  const std::vector<std::string> keys = keysOf(store);
  std::vector<std::pair<std::string, std::string>> found;
  {
    const ReleasedGil released;
    for (const std::string& key : keys) {
      if (key.find(store::kRecordPrefix) == std::string::npos) continue;
      // Unlike get, this does not block if the key has just been deleted.
      std::string value = store.compareSet(key, none, none);
      if (value != none) found.emplace_back(key, std::move(value));
    }
  }
  py::list records;
  for (const auto& [key, value] : found) {
    records.append(py::make_tuple(py::bytes(key), py::bytes(value)));
  }
  return records;
}

py::tuple describeMember(const MemberInfo& info) {
  return py::make_tuple(info.id, py::bytes(joinHostPort(info.ip, info.port)), info.label,
                        info.hostName, info.pid);
}

// Returns None if `bytes` are not a record that this release reads. A spare is a pair of a member
// and its order.
py::object describeRecord(const py::bytes& bytes) {
  const auto record = store::WorldRecord::decode(std::string(bytes));
  if (!record) return py::none();
  constexpr std::array kStates = {"forming", "formed", "closing"};
  const ViewPtr& view = record->view;
  py::list members;
  for (const MemberInfo& info : view ? view->members : std::vector{record->root}) {
    if (!info.ip.empty()) members.append(describeMember(info));
  }
  py::list spares;
  for (const Joiner& spare : record->spares) {
    spares.append(py::make_tuple(describeMember(spare.info), spare.terms.order));
  }
  const bool hasMaxSize = view && view->config.hasMaxSize();
  return py::dict(py::arg("state") = kStates.at(static_cast<size_t>(record->state)),
                  py::arg("epoch") = view ? py::cast(view->epoch) : py::none(),
                  py::arg("arbiter") = view ? py::cast(nameOf(view->config.arbiter)) : py::none(),
                  py::arg("waiting") = record->waiting, py::arg("members") = members,
                  py::arg("max_size") = hasMaxSize ? py::cast(view->config.maxSize) : py::none(),
                  py::arg("spares") = spares);
}

// Raises ConnectionError if this process cannot open any descriptor, which is no fault of a store.
void requireDescriptor() {
  try {
    requireDescriptors(1, "reach a store");
  } catch (const std::system_error& error) {
    PyErr_SetString(PyExc_ConnectionError, error.what());
    throw py::error_already_set();
  }
}

void checkInterface(const std::string& pattern) {
  const std::vector<Interface> all = listInterfaces();
  if (!selectInterfaces(all, pattern).empty()) return;
  throw std::invalid_argument(describeNoInterface(all, pattern));
}

// The address that a join would start with, what chose it, and the IP address that peers are given.
std::tuple<std::string, std::string, std::string> chooseAddress(py::handle settings,
                                                                std::vector<std::string> hosts) {
  const net::NetworkSettings network = networkSettingsOf(settings);
  const ReleasedGil released;
  const net::LocalAddress local =
      net::chooseLocalAddress(network, {std::move(hosts)}, {Clock::now(), checkSignals});
  const std::string& advertised = local.listen.advertisedIp;
  return {local.ip, local.source, advertised.empty() ? local.ip : advertised};
}

// The wildcard address that a server for `host` needs, and why. Empty if it needs none, or if
// `host` is not this host.
std::optional<std::pair<std::string, std::string>> wildcardFor(const std::string& host) {
  const auto chosen = store::chooseServerAddress(host, 0, "");
  if (!chosen || chosen->mayBeElsewhere || chosen->whyWildcard.empty()) return std::nullopt;
  return std::pair(chosen->address.ip(), chosen->whyWildcard);
}

// Why this process cannot create shared memory, if it cannot.
std::optional<std::string> sharedMemoryProblem() {
  try {
    tryOptionalCalls();
    requireSafeToCall(OptionalCall::kCreateSharedMemory, "create shared memory");
    SharedMemory::allocate(1);
    return std::nullopt;
  } catch (const std::system_error& error) {
    return error.what();
  }
}

}  // namespace

net::NetworkSettings networkSettingsOf(py::handle settings) {
  using Variables = std::vector<std::pair<std::string, std::string>>;
  const auto [first, last] = attribute<std::pair<uint16_t, uint16_t>>(settings, "ports");
  const auto [host, port] = attribute<std::pair<std::string, uint16_t>>(settings, "advertise");
  return {attribute<std::string>(settings, "interface"),
          attribute<Variables>(settings, "borrowed_interfaces"),
          {first, last},
          host,
          port};
}

void bindStores(py::module_& module) {
  module.attr("RECORD_PREFIX") = store::kRecordPrefix;
  module.attr("DIAL_REPORT_PREFIX") = store::kDialReportPrefix;
  module.attr("UNREACHABLE_REMEDY") = net::kUnreachableRemedy;
  module.attr("STANDALONE_KEY") = store::kStandaloneKey;
  py::class_<FileStore, c10d::Store, c10::intrusive_ptr<FileStore>>(module, "FileStore")
      .def(py::init([](const std::string& path) {
        const ReleasedGil released;
        return c10::make_intrusive<FileStore>(path);
      }))
      .def_property_readonly("path", [](const FileStore& store) {
        return py::module_::import("os").attr("fsdecode")(py::bytes(store.path()));
      });
  module.def("with_own_file_store", &withOwnFileStore, WithoutGil());
  module.def(
      "keep_store_alive", [](const c10d::Store& store) { keepStoreAlive(&store); }, WithoutGil());
  module.def("list_keys", &listKeys);
  module.def("read_records", &readRecords);
  module.def("describe_record", &describeRecord);
  module.def("shared_memory_problem", &sharedMemoryProblem, WithoutGil());
  module.def("require_descriptor", &requireDescriptor);
  module.def(
      "store_answers",
      [](std::string host, uint16_t port) {
        const auto answers = std::make_shared<bool>(false);
        runUntil(kNever, checkSignals, "mw-store", [answers, host = std::move(host), port] {
          *answers = store::TcpStoreClient(host, port).isReachable();
        });
        return *answers;
      },
      WithoutGil());
  module.def("store_remedy", [](std::string host, uint16_t port) {
    return store::TcpStoreClient(std::move(host), port).remedy();
  });

  module.def("check_interface", &checkInterface, WithoutGil());
  module.def("choose_address", &chooseAddress);
  module.def("wildcard_for", &wildcardFor, WithoutGil());
}

}  // namespace multiworld::python
