#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  multiworld::python::registerExceptionTranslator();
  multiworld::python::bindHooks(module);
  multiworld::python::bindWorlds(module);
  multiworld::python::bindBackend(module);
  multiworld::python::bindDirectCalls(module);
  multiworld::python::bindStores(module);
  multiworld::python::bindStatus(module);
  multiworld::python::bindExtensions(module);
  multiworld::python::bindAsyncio(module);
  multiworld::python::bindDigests(module);
  multiworld::python::bindChannels(module);
}
