#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "checks/diff.h"
#include "checks/report/ballots.h"
#include "checks/runs/lockstep.h"
#include "python/bindings/bindings.h"
#include "src/store/recording.h"
#include "src/store/transport.h"

namespace gradaudit {

namespace py = pybind11;

void bind_trace(py::module_& module) {
  py::class_<Step>(module, "Step")
      .def_readonly("index", &Step::index)
      .def_readonly("records", &Step::records);

  py::class_<Trace>(module, "Trace")
      .def_readonly("facts", &Trace::facts)
      .def_readonly("start", &Trace::start)
      .def_readonly("steps", &Trace::steps)
      .def_readonly("lost", &Trace::lost)
      .def_readonly("is_cut_off", &Trace::is_cut_off)
      .def("digest", [](const Trace& trace,
                        const Config& config) { return py::bytes(pack(digest(config, trace))); })
      .def("set_ranks", [](Trace& trace, const std::vector<std::string>& digests) {
        for (const std::string& bytes : digests) trace.ranks.push_back(unpack_trace(bytes));
      });

  py::class_<Recording>(module, "Recording")
      .def_static("create", &Recording::create)
      .def_static("open", &Recording::open)
      .def_readonly("format", &Recording::format)
      .def_readonly("ranks", &Recording::ranks)
      .def_property_readonly("config", [](const Recording& recording) { return recording.config; })
      .def_readonly("provenance", &Recording::provenance)
      .def("folder", &Recording::folder)
      .def("noise_runs", &Recording::noise_runs)
      .def("read", &Recording::read);

  py::class_<RunWriter>(module, "RunWriter")
      .def(py::init<std::filesystem::path>())
      .def("finish", &RunWriter::finish);

  module.def("pack_plan", [](const RunPlan& plan) { return py::bytes(pack(plan)); });
  module.def("pack_trace", [](const Trace& trace) { return py::bytes(pack(trace)); });
  module.def("unpack_plan", unpack_plan);
  module.def("unpack_trace", unpack_trace);
  module.def("is_same_run", is_same_run);
  module.def("elect", elect);
  module.def("diff", diff);
}

}  // namespace gradaudit
