#pragma once

// The parts of the extension module. multiworld/_C.pyi describes it; users see only the Python
// layer.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/interpreter.h"

namespace multiworld::python {

using WithoutGil = py::call_guard<ReleasedGil>;

void bindWorlds(py::module_& module);
void bindBackend(py::module_& module);
void bindGroups(py::module_& module);
void bindStores(py::module_& module);
void bindExtensions(py::module_& module);
void bindAsyncio(py::module_& module);

}  // namespace multiworld::python
