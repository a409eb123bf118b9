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
#include "python/shim/shim.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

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

}  // namespace

void bind_hooks(py::module_& module) {
  module.def("bytes_of",
             [](const py::capsule& record) { return bytes_of(*record.get_pointer<Record>()); });
  module.def("tensor_of", [](const py::capsule& capsule) {
    const Record& record = *capsule.get_pointer<Record>();
    return record.values ? std::optional(tensor_of(record)) : std::nullopt;
  });

  const py::class_<Sight, std::shared_ptr<Sight>> sight(module, "Sight");
  py::class_<Witness>(module, "Witness")
      .def(py::init<std::function<void()>>())
      .def("see", &Witness::see)
      .def("see_again", &Witness::see_again)
      .def("take_changed", &Witness::take_changed);

  py::class_<LeafHook>(module, "LeafHook")
      .def(py::init([](const at::Tensor& leaf, const std::string& name, int kind, RecorderId id) {
        return std::make_unique<LeafHook>(leaf, Site{name, static_cast<Kind>(kind)}, id);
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
  module.def("end_pinned_allocation_to_pool", end_pinned_allocation_to_pool);
  module.def("generator_mark",
             [](std::optional<int> gpu) { return generator_mark(gpu.value_or(kHost)); });
}

}  // namespace gradaudit
