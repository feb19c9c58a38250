#pragma once

// Brings worlds from Python into an extension. With this header, a function that pybind11 binds may
// take an mw::WorldPtr, and Python passes it a multiworld.World.

#include <torch/csrc/utils/pybind.h>

#include <string>

#include "world.h"

namespace mw {
namespace detail {

// The number changes if mw::World or mw::BrokenWorldError ever changes incompatibly, so that a
// stale extension gets an error instead of calling the wrong method.
inline constexpr const char* kCapsuleName = "multiworld.World.1";

}  // namespace detail

// The world behind a multiworld.World. Needs the GIL.
inline WorldPtr fromPython(pybind11::handle world) {
  const pybind11::object capsule =
      pybind11::module_::import("multiworld._cpp").attr("capsule")(world);
  const void* const held = PyCapsule_GetPointer(capsule.ptr(), detail::kCapsuleName);
  if (held != nullptr) return *static_cast<const WorldPtr*>(held);
  PyErr_Clear();
  throw pybind11::import_error("this extension was built for another multiworld: rebuild it");
}

// The world of this name, as from multiworld.get_world. Takes the GIL.
inline WorldPtr getWorld(const std::string& name) {
  const pybind11::gil_scoped_acquire gil;
  return fromPython(pybind11::module_::import("multiworld").attr("get_world")(name));
}

}  // namespace mw

template <>
class pybind11::detail::type_caster<mw::WorldPtr> {
 public:
  PYBIND11_TYPE_CASTER(mw::WorldPtr, const_name("multiworld.World"));

  bool load(handle source, bool /*convert*/) {
    if (!isinstance(source, module_::import("multiworld").attr("World"))) return false;
    value = mw::fromPython(source);
    return true;
  }
};
