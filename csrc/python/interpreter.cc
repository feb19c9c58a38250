#include "python/interpreter.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <array>

#include "base/log.h"
#include "base/thread_exit.h"
#include "torch/errors.h"
#include "torch/interpreter_hooks.h"
#include "world/world.h"

namespace multiworld::python {
namespace {

py::object errorType(const char* name) {
  return py::module_::import("multiworld._errors").attr(name);
}

py::tuple argumentsOf(const mw::BrokenWorldError& error) {
  return py::make_tuple(error.what_without_backtrace(), error.world, error.epoch,
                        py::tuple(py::cast(error.ranks)), error.cause);
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const mw::BrokenWorldError& error) {  // Ours, or a copy that an extension throws.
    PyErr_SetObject(errorType("BrokenWorldError").ptr(), argumentsOf(error).ptr());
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

// The class to put in a python_error. Autograd restores one twice. From Python 3.12 each time makes
// the instance at once, which is a SystemError while the first is pending. So this subclass drops
// what is pending, and makes an instance of its base.
py::object restorableType() {
  py::object base = errorType("BrokenWorldError");
  if constexpr (PY_VERSION_HEX < 0x030C0000) return base;
  const newfunc make = [](PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
    PyErr_Clear();
    return PyObject_Call(reinterpret_cast<PyObject*>(type->tp_base), arguments, keywords);
  };
  static PyObject* subclass = nullptr;  // Guarded by the GIL.
  if (subclass == nullptr) {
    std::array<PyType_Slot, 2> slots{{{Py_tp_new, reinterpret_cast<void*>(make)}, {}}};
    PyType_Spec spec{"multiworld._C.BrokenWorldError", 0, 0, Py_TPFLAGS_DEFAULT, slots.data()};
    subclass = PyType_FromSpecWithBases(&spec, base.ptr());
    if (subclass == nullptr) throw py::error_already_set();
  }
  return py::reinterpret_borrow<py::object>(subclass);
}

// Autograd turns every C++ exception but torch's python_error into a plain RuntimeError. This one
// holds arguments, not an instance, whose traceback would keep the user's frames alive for ever.
std::exception_ptr forFuture(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BrokenWorldError& error) {
    const py::gil_scoped_acquire gil;
    python_error wrapped;
    wrapped.type = restorableType().release().ptr();
    wrapped.value = argumentsOf(error).release().ptr();
    wrapped.message = error.broken.what();
    return std::make_exception_ptr(wrapped);
  } catch (...) {
    return thrown;
  }
}

void forgetBatch(World& world) {
  const py::gil_scoped_acquire gil;
  py::module_::import("multiworld._core.hooks").attr("forget_batch")(world.shared_from_this());
}

// Has the hook `name` call `action`, which may wait for peers.
void surround(const char* name, World& world, const auto& action) {
  const py::gil_scoped_acquire gil;
  const py::cpp_function callable([&action] { return action(); }, py::call_guard<ReleasedGil>());
  py::module_::import("multiworld._core.hooks").attr(name)(world.shared_from_this(), callable);
}

py::handle logLineInPython;  // Never freed.

// Lines come from any thread and under any lock, so a callback thread takes the GIL for them.
void logThroughPython(LogLevel level, const std::string& line) {
  constexpr size_t kLongestLine = 8192;
  Runtime* const runtime = Runtime::existing();
  if (runtime == nullptr) return;
  runtime->callbacks.post(runtime, [level, line] {
    const py::gil_scoped_acquire gil;
    callUnattended(logLineInPython,
                   py::make_tuple(static_cast<int>(level), printable(line, kLongestLine)));
  });
}

}  // namespace

void connectInterpreter() {
  py::register_exception_translator(translate);
  interpreterHooks = {
      .onCall = prepareThread,
      .interrupt = checkSignals,
      .forFuture = forFuture,
      .forgetBatch = forgetBatch,
      .changeMembers = [](World& world,
                          const auto& change) { surround("change_members", world, change); },
      .handOver = [](World& world, const auto& shrink) { surround("hand_over", world, shrink); },
  };
  logLineInPython = py::object(py::module_::import("multiworld._core.log").attr("relay")).release();
  setLogSink(logThroughPython);
}

void prepareThread() {
  sleepInsteadOfExiting([] { return Py_IsInitialized() == 0; });
}

void checkSignals() {
  if (gettid() != getpid()) {
    // A daemon thread stops here once the interpreter is finalizing, since what it goes on to use
    // is about to be destroyed.
    while (Py_IsInitialized() == 0) pause();
    return;
  }
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void callUnattended(py::handle callback, py::handle argument) {
  PyObject* const result = PyObject_CallOneArg(callback.ptr(), argument.ptr());
  result != nullptr ? Py_DECREF(result) : PyErr_WriteUnraisable(callback.ptr());
}

py::object toPython(const BrokenWorld& error) {
  return errorType("BrokenWorldError")(*argumentsOf(BrokenWorldError(error)));
}

std::shared_ptr<py::object> shareAcrossThreads(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace multiworld::python
