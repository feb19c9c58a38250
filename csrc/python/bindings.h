#pragma once

// The parts of the extension module, which only the Python package uses. multiworld/_C.pyi declares
// what they bind.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "net/local_address.h"
#include "python/interpreter.h"

namespace multiworld::python {

using WithoutGil = py::call_guard<ReleasedGil>;

// Reads an attribute of a Python object, such as one of the package's Settings. Needs the GIL.
template <typename T>
T attribute(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

// Converts the package's NetworkSettings. Needs the GIL.
net::NetworkSettings networkSettingsOf(py::handle settings);

void bindHooks(py::module_& module);
void bindWorlds(py::module_& module);
void bindBackend(py::module_& module);
void bindDirectCalls(py::module_& module);
void bindStores(py::module_& module);
void bindStatus(py::module_& module);
void bindExtensions(py::module_& module);
void bindAsyncio(py::module_& module);
void bindDigests(py::module_& module);
void bindChannels(py::module_& module);

}  // namespace multiworld::python
