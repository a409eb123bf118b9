#include "checks/shards.h"

#include <pybind11/stl.h>

#include "checks/shards/share.h"
#include "python/bindings/bindings.h"
#include "src/store/transport.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

using Ranges = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;

Placement make_placement(Shape whole, const Ranges& ranges, int term, int terms, double weight) {
  Placement placement{std::move(whole), {}, term, terms, weight};
  for (const auto& axis : ranges) {
    std::vector<Segment>& segments = placement.segments.emplace_back();
    for (const auto& [start, size] : axis) segments.push_back({start, size});
  }
  return placement;
}

Ranges ranges_of(const Placement& placement) {
  Ranges ranges;
  for (const std::vector<Segment>& segments : placement.segments) {
    auto& axis = ranges.emplace_back();
    for (const auto& [start, size] : segments) axis.emplace_back(start, size);
  }
  return ranges;
}

}  // namespace

void bind_shards(py::module_& module) {
  py::class_<Placement>(module, "Placement")
      .def(py::init(&make_placement), py::arg("whole"), py::arg("segments"), py::arg("term") = 0,
           py::arg("terms") = 1, py::arg("weight") = 1.0)
      .def_static("of_whole", &Placement::of_whole)
      .def_readonly("whole", &Placement::whole)
      .def_property_readonly("segments", ranges_of)
      .def_property_readonly("shape", &Placement::shape);

  py::class_<Placing>(module, "Placing")
      .def(py::init<>())
      .def_readwrite("takes_whole", &Placing::takes_whole)
      .def_readonly("cuts", &Placing::cuts)
      .def_readonly("notes_lines", &Placing::notes_lines)
      .def("parts_of", [](const Placing& placing, int rank) {
        std::map<std::string, Placement> parts;
        for (const auto& [name, split] : placing.splits)
          parts[name] = split.parts.at(split.part_of_rank.at(rank));
        return parts;
      });

  using Line = std::optional<Source>;
  py::class_<RankLines>(module, "RankLines")
      .def(py::init<Line, Line, Line, Line>(), py::arg("outside_autograd"),
           py::arg("unused_result"), py::arg("reduction"), py::arg("scaling"));

  module.def("pack_share", [](const Trace& trace) { return py::bytes(pack(share_of(trace))); });
  module.def("audit_ranks", [](const Config& config, const py::function& run) {
    return audit_ranks(config, [&run](const RunPlan& plan) {
      std::vector<Trace> shares;
      for (const py::handle share : run(py::cast(plan, py::return_value_policy::copy)))
        shares.push_back(unpack_trace(share.cast<std::string_view>()));
      return std::optional(std::move(shares));
    });
  });
}

}  // namespace gradaudit
