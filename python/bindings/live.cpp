#include "checks/live.h"

#include <pybind11/stl.h>

#include "python/bindings/bindings.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

Trace taken(const py::object& trace) {
  return std::move(trace.cast<Trace&>());
}

}  // namespace

void bind_live(py::module_& module) {
  py::class_<Drift>(module, "Drift")
      .def(py::init([](std::string name, std::string then, std::string now, bool is_switch,
                       const std::optional<py::function>& rewound) {
        Drift drift{std::move(name), std::move(then), std::move(now), is_switch};
        if (rewound) drift.rewound = [run = *rewound] { return taken(run()); };
        return drift;
      }));

  py::class_<KnownRounding>(module, "KnownRounding").def(py::init<>());

  module.def("without_probes", [](const RunPlan& plan) {
    return RunPlan{.role = Role::Bare, .keep = plan.keep, .limits = plan.limits};
  });
  module.def("wants_values", [](const RunPlan& plan) { return !plan.keep.empty(); });

  module.def("audit_live", [](const Config& config, const py::function& run,
                              const py::function& draws_otherwise, const py::function& drifts,
                              const py::function& moved, const py::function& note_leak,
                              KnownRounding& known) {
    const auto runner = [&run](const RunPlan& plan) -> std::optional<Trace> {
      const py::object trace = run(py::cast(plan, py::return_value_policy::copy));
      return trace.is_none() ? std::nullopt : std::optional(taken(trace));
    };
    return audit_live(config, runner,
                      {[&] { return draws_otherwise().cast<bool>(); },
                       [&] { return drifts().cast<std::vector<Drift>>(); },
                       [&] { return moved().cast<std::set<std::string>>(); }, [&] { note_leak(); }},
                      known);
  });
}

}  // namespace gradaudit
