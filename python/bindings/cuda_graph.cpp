#include <pybind11/stl.h>

#include "checks/report/graph_output.h"
#include "python/bindings/bindings.h"
#include "src/cuda/inspection.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

// Python knows CUDA's handles as numbers.
void* handle(std::uintptr_t number) {
  return reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr)
}

using NamedSite = std::optional<std::pair<std::string, std::string>>;

std::optional<Site> site_of(const NamedSite& named) {
  if (!named) return std::nullopt;
  const auto kind = std::ranges::find(kKindNames, named->second) - kKindNames.begin();
  return Site{named->first, static_cast<Kind>(kind)};
}

}  // namespace

void bind_cuda_graph(py::module_& module) {
  py::class_<GraphMap>(module, "GraphMap")
      .def("json",
           [](const GraphMap& map, const NamedSite& site) { return to_json(map, site_of(site)); })
      .def("dot",
           [](const GraphMap& map, const NamedSite& site) { return to_dot(map, site_of(site)); });

  module.def("inspect_graph", [](std::uintptr_t graph) { return cuda::inspect(handle(graph)); });
  module.def("graph_being_captured", [](std::uintptr_t stream) {
    return reinterpret_cast<std::uintptr_t>(cuda::graph_being_captured(handle(stream)));
  });
  module.def("write_verbose_dump", [](std::uintptr_t graph, const std::string& path) {
    cuda::write_verbose_dump(handle(graph), path);
  });
}

}  // namespace gradaudit
