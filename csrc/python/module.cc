#include "python/bindings.h"
#include "python/interpreter.h"

PYBIND11_MODULE(_C, module) {
  multiworld::python::connectInterpreter();
  multiworld::python::bindWorlds(module);
  multiworld::python::bindBackend(module);
  multiworld::python::bindGroups(module);
  multiworld::python::bindStores(module);
  multiworld::python::bindExtensions(module);
  multiworld::python::bindAsyncio(module);
}
