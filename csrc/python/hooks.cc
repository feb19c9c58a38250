// Fills the table of torch/hooks.h, and forwards the core's log lines. All calls from C++ to the
// package's Python code go through callPython().

#include "torch/hooks.h"

#include "base/log.h"
#include "python/bindings.h"
#include "python/python_stores.h"
#include "world/world.h"

namespace multiworld::python {
namespace {

// The functions that multiworld/_core/hooks.py installs, by name. The dictionary is never freed,
// since background threads may outlive the module.
py::handle pythonHooks;

template <typename Result = void>
Result callPython(const char* name, const auto&... arguments) {
  const py::gil_scoped_acquire gil;
  return pythonHooks[name](arguments...).template cast<Result>();
}

// Passes `action` to a Python hook, which calls it. The action may wait for peers.
void callPythonAround(const char* name, World& world, const auto& action) {
  const py::gil_scoped_acquire gil;
  callPython(name, world.shared_from_this(),
             py::cpp_function([&action] { return action(); }, WithoutGil()));
}

double timeoutOf(const c10d::Backend::Options& options) {
  return std::chrono::duration<double>(options.timeout).count();
}

void withoutGil(const std::function<void()>& wait) {
  std::optional<ReleasedGil> released;
  if (PyGILState_Check() != 0) released.emplace();
  wait();
}

// Lines are logged on any thread and under any lock, so a callback thread takes the GIL for them.
void logToPython(LogLevel level, const std::string& line) {
  constexpr size_t kMaxLineSize = 8192;
  Runtime* const runtime = Runtime::existing();
  if (runtime == nullptr) return;
  runtime->callbacks.post(runtime, [level, line] {
    const py::gil_scoped_acquire gil;
    callUserCode(pythonHooks["log"],
                 py::make_tuple(static_cast<int>(level), "%s", printable(line, kMaxLineSize)));
  });
}

}  // namespace

void bindHooks(py::module_& module) {
  pythonHooks = py::dict().release();
  module.def("install_hooks",
             [](const py::kwargs& functions) { pythonHooks.attr("update")(functions); });
  setLogSink(logToPython);
  hooks = {
      .onCall = prepareThread,
      .interrupt = checkSignals,
      .withoutGil = withoutGil,
      .wrapFutureError = wrapFutureError,
      .forgetBatch = [](World& world) { callPython("forget_batch", world.shared_from_this()); },
      .changeMembers =
          [](World& world, const auto& change) {
            callPythonAround("change_members", world, change);
          },
      .handOver = [](World& world,
                     const auto& shrink) { callPythonAround("hand_over", world, shrink); },
      .split =
          [](World& parent, const auto& store, const auto& ranks, const auto& options) {
            return callPython<Hooks::BackendPtr>("split", parent.shared_from_this(), store, ranks,
                                                 options->group_name, timeoutOf(*options), options);
          },
      .merge =
          [](World& parent, const auto& store, int rank, int size, const auto& options) {
            return callPython<Hooks::BackendPtr>("merge", parent.shared_from_this(), store, rank,
                                                 size, options.group_name, timeoutOf(options));
          },
      .beforeFakeData = [] { callPython("before_fake_data"); },
      .callStore = callStore,
      .serviceOf = serviceOf,
      .peekService = peekService,
  };
}

}  // namespace multiworld::python
