// The parts of the extension that needs no torch. gradaudit/_core.pyi holds their types.
#pragma once

#include <pybind11/pybind11.h>

namespace gradaudit {

void bind_config(pybind11::module_& module);
void bind_audit(pybind11::module_& module);
void bind_local(pybind11::module_& module);
void bind_inquiry(pybind11::module_& module);
void bind_live(pybind11::module_& module);
void bind_report(pybind11::module_& module);
void bind_trace(pybind11::module_& module);
void bind_shards(pybind11::module_& module);
void bind_cuda_graph(pybind11::module_& module);
void bind_probes(pybind11::module_& module);

}  // namespace gradaudit
