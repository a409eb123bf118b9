#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "hooks/jitter.h"
#include "hooks/taper.h"
#include "hooks/tensors.h"
#include "python/bindings/bindings.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

// A step, and whether it has begun.
using When = std::pair<int, bool>;

void bind_ops(py::module_& module) {
  py::class_<Use>(module, "Use").def_readonly("storage", &Use::storage);

  py::enum_<Setting::Type>(module, "SettingType")
      .value("REAL", Setting::Type::Real)
      .value("WHOLE", Setting::Type::Whole)
      .value("OTHER", Setting::Type::Other);
  py::class_<Setting>(module, "Setting").def(py::init<std::string, std::string, Setting::Type>());

  py::class_<Op>(module, "Op")
      .def(py::init<std::string, std::string>())
      .def_readwrite("settings", &Op::settings)
      .def_readwrite("inputs", &Op::inputs)
      .def_readwrite("outputs", &Op::outputs)
      .def_readwrite("source", &Op::source)
      .def_readwrite("origin", &Op::origin)
      .def_readwrite("graph", &Op::graph)
      .def_readwrite("escaped", &Op::escaped)
      .def_readwrite("is_view", &Op::is_view)
      .def_readwrite("is_random", &Op::is_random)
      .def_readwrite("in_hook", &Op::in_hook)
      .def_readwrite("in_backward", &Op::in_backward)
      .def_readwrite("stream", &Op::stream)
      .def("set_probe", [](Op& op, std::string name, int kind) {
        op.probe = Site{std::move(name), static_cast<Kind>(kind)};
      });

  py::class_<Bindings>(module, "Bindings")
      .def(py::init<std::map<std::string, StorageId>, std::map<std::string, bool>>());
}

}  // namespace

void bind_tape(py::module_& module) {
  bind_ops(module);
  const py::class_<Tape> tape(module, "Tape");

  py::class_<Taper>(module, "Taper")
      .def(py::init<>())
      .def("use", &Taper::use)
      .def("add_op", &Taper::add_op)
      .def("collect", &Taper::collect)
      .def("finish", &Taper::finish)
      .def("begin_graph",
           [](Taper& taper, Bindings before, std::uint64_t stream) {
             taper.tape.graphs.push_back({.stream = stream, .before = std::move(before)});
             return taper.tape.graphs.size() - 1;
           })
      .def("end_graph",
           [](Taper& taper, int graph, Bindings after) {
             taper.tape.graphs.at(graph).after = std::move(after);
           })
      .def("note_op",
           [](Taper& taper, int op, When when) {
             taper.tape.events.push_back({Event::Type::Op, op, when.first, when.second});
           })
      .def("note_capture",
           [](Taper& taper, int graph, When when) {
             taper.tape.events.push_back({Event::Type::Capture, graph, when.first, when.second});
           })
      .def("note_replay",
           [](Taper& taper, int graph, When when, int replay, Bindings now, std::uint64_t stream) {
             taper.tape.events.push_back({Event::Type::Replay, graph, when.first, when.second,
                                          replay, std::move(now), stream});
           })
      .def("note_freed", [](Taper& taper, StorageId storage, int op,
                            int step) { taper.tape.freed.push_back({storage, op, step}); })
      .def("note_released", [](Taper& taper, StorageId storage, Source line) {
        taper.tape.released.emplace(storage, std::move(line));
      });

  module.def("jitter", jitter);
  module.def("current_stream",
             [](int device) { return reinterpret_cast<std::uintptr_t>(current_stream(device)); });
}

}  // namespace gradaudit
