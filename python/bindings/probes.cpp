#include <pybind11/stl.h>

#include "python/bindings/bindings.h"
#include "src/cuda/device_log.h"
#include "src/recorders/probe.h"
#include "src/tape.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

// A ProbeRecorder that probes can reach while this lives.
struct OpenProbe {
  OpenProbe(bool keep_values, bool in_eager, std::size_t records, std::size_t value_bytes,
            std::size_t value_replays)
      : recorder(std::make_shared<ProbeRecorder>(keep_values ? Keep::Values : Keep::Fingerprint,
                                                 in_eager,
                                                 LogLimits{records, value_bytes, value_replays})),
        enrolment(recorder) {}

  std::shared_ptr<ProbeRecorder> recorder;
  Enrolment enrolment;
};

void bind_records(py::module_& module) {
  py::class_<Fingerprint>(module, "Fingerprint")
      .def_readonly("hash", &Fingerprint::hash)
      .def_readonly("norm", &Fingerprint::norm)
      .def_readonly("largest", &Fingerprint::largest)
      .def_readonly("nans", &Fingerprint::nans)
      .def_readonly("infinities", &Fingerprint::infinities)
      .def("sketch", &Fingerprint::whole_sketch);

  py::class_<Record>(module, "Record")
      .def_property_readonly("name", [](const Record& record) { return record.site.name; })
      .def_property_readonly("kind", [](const Record& record) { return name_of(record.site.kind); })
      .def_property_readonly(
          "kind_number", [](const Record& record) { return static_cast<int>(record.site.kind); })
      .def_property_readonly("dtype", [](const Record& record) { return info(record.dtype).name; })
      .def_readonly("shape", &Record::shape)
      .def_readonly("graph", &Record::graph)
      .def_readonly("replay", &Record::replay)
      .def_readonly("order", &Record::order)
      .def_readonly("invocation", &Record::invocation)
      .def_readonly("fingerprint", &Record::fingerprint)
      .def("capsule", [](const Record& record) { return py::capsule(&record); });
}

}  // namespace

void bind_probes(py::module_& module) {
  bind_records(module);
  module.attr("AUDIT_RECORDER") = kAuditRecorder;

  py::class_<OpenProbe>(module, "Probe")
      .def(py::init<bool, bool, std::size_t, std::size_t, std::size_t>(), py::arg("keep_values"),
           py::arg("in_eager"), py::arg("records"), py::arg("value_bytes"),
           py::arg("value_replays"))
      .def_property_readonly("id", [](const OpenProbe& probe) { return probe.enrolment.id(); })
      .def("read", [](const OpenProbe& probe, std::optional<std::pair<int, std::uintptr_t>> given) {
        std::optional<std::pair<int, cuda::Stream>> stream;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
        if (given) stream = {given->first, reinterpret_cast<cuda::Stream>(given->second)};
        const std::shared_ptr<ProbeRecorder> recorder = probe.recorder;
        const py::gil_scoped_release unlocked;
        Reading reading = recorder->read(stream);
        return std::tuple(std::move(reading.records), reading.lost, reading.lost_values);
      });

  module.def("set_running_tape", set_running_tape);
  module.def("name_of_call", name_of_call);
  module.def("cuda_version", cuda::toolkit_version);
  module.def("device_bytes", cuda::device_bytes);
  module.def("free_retired", cuda::free_retired);
}

}  // namespace gradaudit
