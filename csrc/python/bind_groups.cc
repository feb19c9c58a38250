#include "python/bindings.h"

namespace multiworld::python {

void bindGroups(py::module_& /*module*/) {}

}  // namespace multiworld::python
