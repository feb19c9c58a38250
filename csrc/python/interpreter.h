#pragma once

// Helpers for the GIL, signals and exceptions.

#include <torch/csrc/utils/pybind.h>

#include <exception>
#include <memory>

#include "base/error.h"

namespace multiworld::python {

// Makes the core's exceptions raise their counterparts in multiworld/_errors.py.
void registerExceptionTranslator();

// See Hooks::wrapFutureError.
std::exception_ptr wrapFutureError(std::exception_ptr thrown);

// Lets the calling thread outlive the interpreter, as a daemon thread may. When it next asks for
// the GIL, it then sleeps instead of aborting the process.
void prepareThread();

// Releases the GIL for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil() { prepareThread(); }

 private:
  py::gil_scoped_release released_;
};

// Runs Python's pending signal handlers, and throws what they raise. Call it without the GIL.
void checkSignals();

// Calls user code on a background thread, and reports its exception as unraisable. Needs the GIL.
void callUserCode(py::handle callback, const py::tuple& arguments);

// Makes a multiworld.BrokenWorldError. Needs the GIL.
py::object toPython(const BrokenWorld& error);

// Returns a reference that any thread may drop, with or without the GIL.
std::shared_ptr<py::object> shareAcrossThreads(py::object object);

}  // namespace multiworld::python
