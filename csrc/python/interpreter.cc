#include "python/interpreter.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include "base/log.h"
#include "torch/errors.h"
#include "world/runtime.h"

namespace multiworld::python {
namespace {

py::object errorType(const char* name) {
  return py::module_::import("multiworld._errors").attr(name);
}

py::tuple argumentsOf(const BrokenWorld& error) {
  return py::make_tuple(error.what(), error.world, error.epoch,
                        py::tuple(py::cast(error.failure.ranks)), nameOf(error.failure.cause));
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const BrokenWorldError& error) {
    PyErr_SetObject(errorType("BrokenWorldError").ptr(), argumentsOf(error.broken).ptr());
  } catch (const WaitTimeout& error) {
    PyErr_SetString(errorType("WaitTimeoutError").ptr(), error.what_without_backtrace());
  } catch (const JoinError& error) {
    PyErr_SetString(errorType("JoinError").ptr(), error.what());
  } catch (const EvictedError& error) {
    PyErr_SetString(errorType("EvictedError").ptr(), error.what());
  } catch (const RegroupError& error) {
    PyErr_SetString(errorType("RegroupError").ptr(), error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

// Autograd turns every C++ exception but torch's python_error into a plain RuntimeError. This one
// holds arguments, not an instance, whose traceback would keep the user's frames alive for ever.
std::exception_ptr forFuture(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BrokenWorldError& error) {
    const py::gil_scoped_acquire gil;
    python_error wrapped;
    wrapped.type = errorType("BrokenWorldError").release().ptr();
    wrapped.value = argumentsOf(error.broken).release().ptr();
    wrapped.message = error.broken.what();
    return std::make_exception_ptr(wrapped);
  } catch (...) {
    return thrown;
  }
}

void logThroughPython(LogLevel level, const std::string& line) {
  Runtime* const runtime = Runtime::existing();
  if (runtime == nullptr) return;
  runtime->callbacks.post(runtime, [level, line] {
    const py::gil_scoped_acquire gil;
    try {
      const py::object logger = py::module_::import("logging").attr("getLogger")("multiworld");
      logger.attr("log")(static_cast<int>(level), "%s", printable(line, 8192));
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("multiworld's logger");
    }
  });
}

}  // namespace

void connectInterpreter() {
  py::register_exception_translator(translate);
  interpreterHooks = {checkSignals, forFuture};
  setLogSink(logThroughPython);
}

void checkSignals() {
  if (gettid() != getpid()) {
    // A daemon thread that asked a dying interpreter for the GIL would be unwound through C++
    // destructors, which aborts the process. It is about to end with the process anyway.
    while (Py_IsInitialized() == 0) pause();
    return;
  }
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

py::object toPython(const BrokenWorld& error) {
  return errorType("BrokenWorldError")(*argumentsOf(error));
}

std::shared_ptr<py::object> shareAcrossThreads(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace multiworld::python
