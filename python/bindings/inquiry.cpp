#include "src/inquiry.h"

#include <pybind11/stl.h>

#include "checks/compare/trials.h"
#include "checks/gradients/derivatives.h"
#include "python/bindings/bindings.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

void bind_derivatives(py::module_& module) {
  py::class_<Trial>(module, "Trial")
      .def(py::init<double, double, double, double, double>())
      .def_readonly("claimed", &Trial::claimed)
      .def_readonly("observed", &Trial::observed)
      .def_readonly("noise", &Trial::noise)
      .def_readwrite("slack", &Trial::slack);

  py::enum_<Direction>(module, "Direction")
      .value("RANDOM", Direction::Random)
      .value("STEEPEST", Direction::Steepest)
      .value("OUTWARD", Direction::Outward)
      .value("LAST_LINE", Direction::LastLine)
      .value("PART", Direction::Part);

  py::class_<Portion>(module, "Portion")
      .def(py::init<std::string, std::vector<std::int64_t>, std::int64_t>());

  py::class_<Derivative>(module, "Derivative")
      .def(py::init<>())
      .def_readwrite("position", &Derivative::position)
      .def_readwrite("name", &Derivative::name)
      .def_readwrite("form", &Derivative::form)
      .def_readwrite("floor", &Derivative::floor)
      .def_readwrite("trials", &Derivative::trials)
      .def_readwrite("part", &Derivative::part)
      .def_readwrite("unwritten", &Derivative::unwritten)
      .def_readwrite("strides_error", &Derivative::strides_error)
      .def_readwrite("is_missing", &Derivative::is_missing);

  py::class_<TriedFunction>(module, "TriedFunction")
      .def(py::init<>())
      .def_readwrite("name", &TriedFunction::name)
      .def_readwrite("modules", &TriedFunction::modules)
      .def_readwrite("step", &TriedFunction::step)
      .def_readwrite("source", &TriedFunction::source)
      .def_readwrite("is_compiled", &TriedFunction::is_compiled)
      .def_readwrite("must_take_any_strides", &TriedFunction::must_take_any_strides)
      .def_readwrite("trouble", &TriedFunction::trouble)
      .def_readwrite("derivatives", &TriedFunction::derivatives);

  using Ruling = Weighed::Ruling;
  py::class_<Weighed>(module, "Weighed")
      .def_readonly("limit", &Weighed::limit)
      .def_property_readonly("is_in_doubt",
                             [](const Weighed& one) { return one.ruling != Ruling::Agrees; })
      .def_property_readonly("is_wrong",
                             [](const Weighed& one) { return one.ruling == Ruling::Wrong; });

  module.attr("CONFIRMING_TRIALS") = kConfirmingTrials;
  module.def("weigh_trials", [](const std::vector<Trial>& trials, double floor) {
    return weigh_trials(trials, floor);
  });
  module.def("report_on", report_on);
}

}  // namespace

void bind_inquiry(py::module_& module) {
  bind_derivatives(module);

  py::class_<Inquiry>(module, "Inquiry")
      .def_readonly("is_full", &Inquiry::is_full)
      .def_readonly("notes_mutations", &Inquiry::notes_mutations)
      .def_readonly("protect", &Inquiry::protect)
      .def_readonly("seeks_writer", &Inquiry::seeks_writer);

  using What = Mutation::What;
  py::enum_<What>(module, "Mutated")
      .value("SAVED", What::Saved)
      .value("KEPT", What::Kept)
      .value("INPUT", What::Input)
      .value("GRADIENT", What::Gradient)
      .value("RECOMPUTED", What::Recomputed)
      .value("RESULT", What::Result)
      .value("BUFFER", What::Buffer);

  module.attr("LEAST_KEPT_SHARE") = kLeastKeptShare;
  py::class_<Answers>(module, "Answers")
      .def(py::init<>())
      .def_readwrite("functions", &Answers::functions)
      .def_readwrite("writer", &Answers::writer)
      .def_readwrite("other_optimizers", &Answers::other_optimizers)
      .def_readwrite("replacements", &Answers::replacements)
      .def("add_update",
           [](Answers& answers, std::string name, int step, double share, double rate) {
             answers.updates.push_back({std::move(name), step, share, rate});
           })
      .def("add_mutation",
           [](Answers& answers, What what, std::string key, int step, std::string site,
              std::string function, std::optional<Source> source, double error) {
             answers.mutations.push_back({what, std::move(key), step, std::move(site),
                                          std::move(function), std::move(source), error});
           });
}

}  // namespace gradaudit
