#pragma once

// Calls into stores that are written in Python.

#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "torch/hooks.h"

namespace multiworld::python {

// See Hooks::callStore. Call it without the GIL.
void callStore(const c10d::Store& store, const std::function<void()>& call);

// Makes all later calls to such stores fail. Call it without the GIL, before Python finalizes.
void stopStoreCalls();

// See the hooks of these names.
Service serviceOf(const c10d::Store& store);
std::string peekService(const c10d::Store& store, const std::string& key);

// Calls a method that torch does not forward to Python, if the store defines it.
std::optional<std::vector<std::string>> listFrom(const c10d::Store& store, const char* method);

}  // namespace multiworld::python
