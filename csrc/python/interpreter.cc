#include "python/interpreter.h"

#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <array>

#include "base/thread_exit.h"
#include "torch/errors.h"

namespace multiworld::python {
namespace {

py::object errorType(const char* name) {
  return py::module_::import("multiworld._errors").attr(name);
}

// An error that a user's extension has made has no labels.
py::tuple argumentsOf(const mw::BrokenWorldError& error) {
  const auto* own = dynamic_cast<const BrokenWorldError*>(&error);
  const auto labels = own != nullptr ? own->broken.labels : std::vector<std::string>();
  return py::make_tuple(error.what_without_backtrace(), error.world, error.epoch,
                        py::tuple(py::cast(error.ranks)), error.cause, py::tuple(py::cast(labels)));
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const mw::BrokenWorldError& error) {  // A user's extension may throw one too.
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

// The exception class to store in a python_error. Autograd restores a python_error twice. From
// Python 3.12 each restore creates the instance at once, which is a SystemError while the first is
// pending. So this subclass clears the pending error, and creates an instance of its base.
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

}  // namespace

void registerExceptionTranslator() {
  py::register_exception_translator(translate);
}

// Autograd turns every C++ exception but torch's python_error into a plain RuntimeError. The
// python_error holds the arguments, because an instance's traceback would keep the user's frames
// alive for ever.
std::exception_ptr wrapFutureError(std::exception_ptr thrown) {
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

void prepareThread() {
  sleepInsteadOfExiting([] { return Py_IsInitialized() == 0; });
}

void checkSignals() {
  if (syscall(SYS_gettid) != getpid()) {
    // Only the main thread runs signal handlers. A daemon thread stops here once the interpreter is
    // finalizing, since what it would use next is about to be destroyed.
    while (Py_IsInitialized() == 0) pause();
    return;
  }
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void callUserCode(py::handle callback, const py::tuple& arguments) {
  PyObject* const result = PyObject_CallObject(callback.ptr(), arguments.ptr());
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
