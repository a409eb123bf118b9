#include "checks/report/report.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "checks/report/ballots.h"
#include "python/bindings/bindings.h"
#include "src/text.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

py::tuple grid_of(const Report& report) {
  const Grid& grid = report.grid;
  py::list sites;
  for (const Site& site : grid.sites) {
    sites.append(py::make_tuple(printable(site.name), name_of(site.kind)));
  }
  const py::array_t<Cell> cells({grid.sites.size(), grid.steps.size()}, grid.cells.data());
  return py::make_tuple(sites, grid.steps, cells, grid.probed_sites);
}

}  // namespace

void bind_report(py::module_& module) {
  // NOLINTNEXTLINE
  PYBIND11_NUMPY_DTYPE(Cell, standing, error, limit, reference_norm, candidate_norm);

  py::class_<Report>(module, "Report")
      .def("json", [](const Report& report) { return to_json(report); })
      .def("text", [](const Report& report) { return to_text(report); })
      .def("set_subject",
           [](Report& report, std::string train, std::string reference, std::string torch) {
             report.subject = {std::move(train), std::move(reference), std::move(torch)};
           })
      .def("headline", headline)
      .def("lines",
           [](const Report& report) {
             py::list lines;
             for (const Detail& line : lines_of(report)) {
               lines.append(py::make_tuple(line.label, line.text));
             }
             return lines;
           })
      .def("grid", grid_of)
      .def("ballot", ballot_of)
      .def("speak_for_all", speak_for_all);

  module.def("printable", [](const py::str& text) {
    return printable(text.attr("encode")("utf-8", "backslashreplace").cast<std::string>());
  });
}

}  // namespace gradaudit
