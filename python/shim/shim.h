// The parts of the extension that is built for each torch. gradaudit/_shim.pyi holds their types.
//
// Each torch brings its own pybind11, so no bound type is shared with the other extension. The
// core's objects cross as numbers, tuples and capsules.
#pragma once

#include <pybind11/pybind11.h>

namespace gradaudit {

void bind_call(pybind11::module_& module);
void bind_tape(pybind11::module_& module);
void bind_hooks(pybind11::module_& module);

}  // namespace gradaudit
