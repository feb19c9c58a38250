#include "python/python_stores.h"

#include <mutex>

#include "base/per_process.h"
#include "python/bindings.h"
#include "store/store.h"

namespace multiworld::python {
namespace {

// A new thread that asks for the GIL after finalization crashes, and worlds are left that late.
struct StoreCalls {
  std::mutex mutex;  // Held from the check of `stopped` until the thread has the GIL.
  bool stopped = false;
};

// Torch's class for such stores is in no header.
bool isWrittenInPython(const c10d::Store& store) {
  return std::string_view(typeid(store).name()).find("PythonStore") != std::string_view::npos;
}

}  // namespace

void callStore(const c10d::Store& store, const std::function<void()>& call) {
  if (!isWrittenInPython(store)) return call();
  prepareThread();
  std::unique_lock lock(perProcess<StoreCalls>->mutex);
  if (perProcess<StoreCalls>->stopped) throw store::Unavailable("Python is exiting");
  const py::gil_scoped_acquire gil;
  lock.unlock();
  try {
    call();
  } catch (const py::error_already_set& error) {  // Its what() has a traceback.
    const std::string message = py::str(error.value());
    if (error.matches(PyExc_ConnectionError)) throw store::Unavailable(message);
    throw std::runtime_error(attribute<std::string>(error.type(), "__name__") + ": " + message);
  }
}

void stopStoreCalls() {
  const std::lock_guard lock(perProcess<StoreCalls>->mutex);
  perProcess<StoreCalls>->stopped = true;
}

Service serviceOf(const c10d::Store& store) {
  const auto list = listFrom(store, "_multiworld_service");
  if (!list || list->empty()) return {};
  return {list->front(), {list->begin() + 1, list->end()}};
}

std::string peekService(const c10d::Store& store, const std::string& key) {
  return py::get_override(&store, "_multiworld_peek")(key).cast<std::string>();
}

std::optional<std::vector<std::string>> listFrom(const c10d::Store& store, const char* method) {
  if (!isWrittenInPython(store)) return std::nullopt;
  const py::gil_scoped_acquire gil;
  const py::function function = py::get_override(&store, method);
  if (!function) return std::nullopt;
  return function().cast<std::vector<std::string>>();
}

}  // namespace multiworld::python
