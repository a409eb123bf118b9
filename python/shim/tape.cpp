#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

#include <array>

#include "hooks/ops.h"
#include "hooks/taper.h"
#include "python/shim/call.h"
#include "python/shim/shim.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

// A step, and whether it has begun.
using When = std::pair<int, bool>;

using Line = std::tuple<std::string, int, std::string>;  // The members of a Source.

// Equal for stacks that stand at the same lines, up to a frame that runs `last`, while their code
// lives. Copies of a code object, as each probed module has, share what goes into it.
py::bytes stack_key(py::handle last) {
  const auto steal = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  std::vector<std::array<std::intptr_t, 4>> places;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    PyCodeObject* code = PyFrame_GetCode(frame);
    if (steal(code).is(last)) break;  // The frame holds it too.
    places.push_back({reinterpret_cast<std::intptr_t>(code->co_filename),
                      reinterpret_cast<std::intptr_t>(code->co_linetable), code->co_firstlineno,
                      PyFrame_GetLasti(frame)});
    held = steal(PyFrame_GetBack(frame));
  }
  return {reinterpret_cast<const char*>(places.data()), places.size() * sizeof places[0]};
}

Bindings bindings_of(Taper& taper, const std::vector<std::pair<std::string, at::Tensor>>& bound,
                     std::map<std::string, bool> flags) {
  Bindings bindings{.flags = std::move(flags)};
  for (const auto& [name, tensor] : bound) {
    if (const StorageId storage = taper.storages.pin(tensor)) bindings.storages[name] = storage;
  }
  return bindings;
}

}  // namespace

void bind_tape(py::module_& module) {
  const py::class_<Bindings> bindings(module, "Bindings");
  py::class_<Caller>(module, "Caller")
      .def(py::init([](std::optional<Line> line, std::string origin, bool is_autograd_callback,
                       bool calls_hook) {
        Caller caller{{}, std::move(origin), is_autograd_callback, calls_hook};
        if (line) caller.source = std::make_from_tuple<Source>(std::move(*line));
        return caller;
      }));
  py::class_<Op>(module, "Op").def_property_readonly("probes_sum", [](const Op& op) {
    return op.probe && op.probe->kind == Kind::AccumulatedGrad;
  });
  py::class_<Loan>(module, "Loan").def_readonly("address", &Loan::address);

  py::class_<Taper>(module, "Taper")
      .def(py::init([](std::optional<int> gpu, bool detailed, std::size_t records) {
        return std::make_unique<Taper>(gpu.value_or(kHost), detailed, records);
      }))
      .def("begin_op", &Taper::begin_op)
      .def("end_eager_op",
           [](Taper& taper, Op& op, const Call& call, py::handle result, const Caller& caller,
              When when) {
             const int index =
                 taper.end_op(std::move(op), call, to_value(result), caller, kNoGraph, false);
             taper.tape.events.push_back({Event::Type::Op, index, when.first, when.second});
           })
      .def("end_captured_op",
           [](Taper& taper, Op& op, const Call& call, py::handle result, const Caller& caller,
              int graph, bool is_captured) {
             taper.end_op(std::move(op), call, to_value(result), caller, graph, is_captured);
           })
      .def("note_unwatched_writes", &Taper::note_unwatched_writes)
      .def("collect", &Taper::collect)
      .def("finish",
           [](Taper& taper) {
             return py::capsule(new Tape(taper.finish()),
                                [](void* tape) { delete static_cast<Tape*>(tape); });
           })
      .def("bindings", bindings_of)
      .def("pin", [](Taper& taper, const at::Tensor& tensor) { return taper.storages.pin(tensor); })
      .def("begin_graph", &Taper::begin_graph)
      .def("end_graph",
           [](Taper& taper, int graph, std::optional<Bindings> after) {
             taper.storages.forget_emptied(graph);
             if (after) taper.tape.graphs.at(graph).after = std::move(*after);
           })
      .def("note_capture",
           [](Taper& taper, int graph, When when) {
             taper.tape.events.push_back({Event::Type::Capture, graph, when.first, when.second});
           })
      .def("note_replay",
           [](Taper& taper, int graph, When when, int replay, Bindings now) {
             taper.tape.events.push_back({Event::Type::Replay, graph, when.first, when.second,
                                          replay, std::move(now), taper.stream()});
           })
      .def("take_freed",
           [](Taper& taper, int graph, const HeldTensors& held) {
             return taper.storages.take_freed(graph, held);
           })
      .def("note_freed",
           [](Taper& taper, const Loan& loan, int step) {
             taper.tape.freed.push_back({loan.storage, loan.op, step});
           })
      .def("note_released", [](Taper& taper, StorageId storage, const Caller& caller) {
        if (caller.source) taper.tape.released.emplace(storage, *caller.source);
      });

  module.def("stack_key", stack_key);
  module.def("hide_probes_from_only_mode", hide_probes_from_only_mode);
}

}  // namespace gradaudit
