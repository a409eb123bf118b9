// An extension of its own, since it needs no torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "shield/tracer.h"

PYBIND11_MODULE(_shield, module) {
  module.attr("CANNOT_SHIELD") = gradaudit::shield::kCannotShield;
  module.def("fork_shielded", [](const std::string& store, const std::vector<std::string>& exempt) {
    PyOS_BeforeFork();
    gradaudit::shield::fork_shielded(store, exempt);
    PyOS_AfterFork_Child();
  });
}
