#include <pybind11/stl.h>

#include "python/bindings/bindings.h"
#include "src/measurement.h"
#include "src/run_plan.h"

namespace gradaudit {

namespace py = pybind11;

void bind_local(py::module_& module) {
  py::class_<Anchoring>(module, "Anchoring").def_readonly("set", &Anchoring::set);

  py::class_<Following>(module, "Following")
      .def_readonly("set", &Following::set)
      .def_readonly("dither", &Following::dither)
      .def_readonly("trusts_updates", &Following::trusts_updates)
      .def_property_readonly("uneven", [](const Following& following) {
        std::vector<std::pair<std::string, int>> sites;
        sites.reserve(following.uneven.size());
        for (const Site& site : following.uneven)
          sites.emplace_back(site.name, static_cast<int>(site.kind));
        return sites;
      });

  py::enum_<Trail>(module, "Trail")
      .value("PLAIN", Trail::Plain)
      .value("OPAQUE", Trail::Opaque)
      .value("KINKED", Trail::Kinked)
      .value("FRAGILE", Trail::Fragile);

  py::class_<Deviation>(module, "Deviation").def(py::init<double, double, double, double>());

  py::class_<Outliers>(module, "Outliers")
      .def(py::init<>())
      .def(py::init<std::vector<std::int64_t>, std::int64_t, double, double,
                    std::optional<double>>(),
           py::arg("indices"), py::arg("count"), py::arg("share"), py::arg("rest"),
           py::arg("factor"));

  py::class_<Measurement>(module, "Measurement")
      .def(py::init([](int step, std::string name, int kind, int occurrence) {
        return Measurement{step, {std::move(name), static_cast<Kind>(kind)}, occurrence};
      }))
      .def_property_readonly("error", [](const Measurement& made) { return made.candidate.error; })
      .def_readwrite("trail", &Measurement::trail)
      .def_readwrite("is_far", &Measurement::is_far)
      .def_readwrite("eps", &Measurement::eps)
      .def_readwrite("coarsest_eps", &Measurement::coarsest_eps)
      .def_readwrite("is_comparable", &Measurement::is_comparable)
      .def_readwrite("is_copy", &Measurement::is_copy)
      .def_readwrite("is_of_change", &Measurement::is_of_change)
      .def_readwrite("was_replaced", &Measurement::was_replaced)
      .def_readwrite("is_trusted", &Measurement::is_trusted)
      .def_readwrite("candidate", &Measurement::candidate)
      .def_readwrite("eager", &Measurement::eager)
      .def_readwrite("rows", &Measurement::rows)
      .def_readwrite("columns", &Measurement::columns)
      .def_readwrite("elements", &Measurement::elements);
}

}  // namespace gradaudit
