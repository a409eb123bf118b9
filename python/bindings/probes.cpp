#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "hooks/branch.h"
#include "hooks/generators.h"
#include "hooks/leaf_hook.h"
#include "hooks/ops.h"
#include "hooks/parts.h"
#include "hooks/tensors.h"
#include "hooks/witness.h"
#include "python/bindings/bindings.h"
#include "src/recorders/probe.h"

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

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

void observe_kinds(std::vector<std::pair<int, NamedTensors>> kinds, RecorderId recorder,
                   std::function<void()> wait) {
  std::vector<Sighting> all;
  for (auto& [kind, named] : kinds) {
    for (auto& [name, tensor] : named) {
      all.emplace_back(std::move(tensor), Site{std::move(name), static_cast<Kind>(kind)});
    }
  }
  observe_together(all, recorder, std::move(wait));
}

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
      .def("bytes", bytes_of)
      .def("tensor", [](const Record& record) {
        return record.values ? std::optional(tensor_of(record)) : std::nullopt;
      });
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

  const py::class_<Sight, std::shared_ptr<Sight>> sight(module, "Sight");
  py::class_<Witness>(module, "Witness")
      .def(py::init<std::function<void()>>())
      .def("see", &Witness::see)
      .def("see_again", &Witness::see_again)
      .def("take_changed", &Witness::take_changed);

  py::class_<LeafHook>(module, "LeafHook")
      .def(py::init([](const at::Tensor& leaf, const std::string& name, Kind kind, RecorderId id) {
        return std::make_unique<LeafHook>(leaf, Site{name, kind}, id);
      }));

  module.def("observe", [](const at::Tensor& tensor, const std::string& name, int kind,
                           RecorderId recorder, const std::optional<at::Tensor>& unless) {
    observe(tensor, {name, static_cast<Kind>(kind)}, recorder, unless ? &*unless : nullptr);
  });
  // The function is never released, since the interpreter is gone before static objects are.
  module.def("set_subclass_reader", [](py::function function) {
    set_subclass_reader([reader = function.release()](const at::Tensor& tensor) {
      const py::gil_scoped_acquire locked;
      return reader(tensor).cast<Parts>();
    });
  });
  module.def("observe_together", observe_kinds);
  module.def("observe_grad",
             [](const at::Tensor& tensor, const std::string& name, int kind, RecorderId recorder) {
               observe_grad(tensor, {name, static_cast<Kind>(kind)}, recorder);
             });
  module.def("branch", branch);
  module.def("set_running_tape", set_running_tape);
  module.def("end_pinned_allocation_to_pool", end_pinned_allocation_to_pool);
  module.def("generator_mark",
             [](std::optional<int> gpu) { return generator_mark(gpu.value_or(kHost)); });
  module.def("cuda_version", cuda::toolkit_version);
  module.def("device_bytes", cuda::device_bytes);
  module.def("free_retired", cuda::free_retired);
}

}  // namespace gradaudit
