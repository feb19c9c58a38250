#pragma once

// Where the threads and errors of the layers below meet Python's.

#include <torch/csrc/utils/pybind.h>

#include <memory>

#include "base/error.h"

namespace multiworld::python {

// Routes exceptions, log lines and Ctrl-C between the core and the interpreter.
void connectInterpreter();

// Lets the calling thread outlast the interpreter, as a daemon thread may, without aborting the
// process when it asks for the GIL again.
void prepareThread();

// Releases the GIL for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil() { prepareThread(); }

 private:
  py::gil_scoped_release released_;
};

// Throws if a signal handler does. Call it without the GIL.
void checkSignals();

// Calls user code, whose exceptions have nowhere to go. Needs the GIL.
void callUnattended(py::handle callback, py::handle argument);

// A multiworld.BrokenWorldError. Needs the GIL.
py::object toPython(const BrokenWorld& error);

// A reference that any thread may drop.
std::shared_ptr<py::object> shareAcrossThreads(py::object object);

}  // namespace multiworld::python
