#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "python/bindings/bindings.h"
#include "src/backend.h"
#include "src/config/reader.h"
#include "src/store/config_writer.h"
#include "src/store/error.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

void set_error(const char* type, const std::exception& error) {
  // A file's bytes need not be UTF-8.
  py::set_error(py::module_::import("gradaudit._errors").attr(type),
                py::bytes(error.what()).attr("decode")("utf-8", "replace"));
}

}  // namespace

void bind_config(py::module_& module) {
  py::register_exception_translator([](std::exception_ptr thrown) {  // NOLINT(*-value-param)
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const ConfigError& error) {
      set_error("ConfigError", error);
    } catch (const TraceError& error) {
      set_error("TraceError", error);
    }
  });

  module.def("words", [] {
    std::vector<std::string_view> backends;
    backends.reserve(kBackends.size());
    for (const Backend& backend : kBackends) backends.push_back(backend.name);
    return py::dict(py::arg("backend") = backends, py::arg("cause") = kCauseNames,
                    py::arg("check") = kCheckNames, py::arg("kind") = kKindNames);
  });

  py::class_<Located>(module, "Located")
      .def_readonly("text", &Located::text)
      .def_readonly("where", &Located::where);

  py::class_<LoopTarget, Located>(module, "LoopTarget")
      .def_readonly("is_script", &LoopTarget::is_script)
      .def_readonly("arguments", &LoopTarget::arguments);

  py::enum_<Config::Determinism>(module, "Determinism")
      .value("AUTO", Config::Determinism::Auto)
      .value("ON", Config::Determinism::On)
      .value("OFF", Config::Determinism::Off);

  py::class_<Config>(module, "Config")
      .def(py::init<>())
      .def("read_file", [](Config& config,
                           const std::filesystem::path& path) { read_config_file(path, config); })
      .def("read_settings", [](Config& config, const std::string& text,
                               const std::string& origin) { read_settings(text, origin, config); })
      .def("json", write_config)
      // For a script's process, which needs no loops.
      .def(py::pickle(&write_config,
                      [](const std::string& text) {
                        Config config;
                        read_settings(text, "the config", config);
                        return config;
                      }))
      .def_property_readonly("accumulates",
                             [](const Config& config) {
                               return config.has(Check::Accumulation) ||
                                      config.has(Check::Gradients);
                             })
      .def("split_dim", split_dim)
      .def_readonly("ranks", &Config::ranks)
      .def_readonly("reference_ranks", &Config::reference_ranks)
      .def_readonly("train", &Config::train)
      .def_readonly("reference", &Config::reference)
      .def_readonly("backend", &Config::backend)
      .def_readonly("device", &Config::device)
      .def_readonly("compile", &Config::compile)
      .def_readonly("grad_attribute", &Config::grad_attribute)
      .def_readonly("seed", &Config::seed)
      .def_readonly("warmup", &Config::warmup)
      .def_readonly("first_step", &Config::first_step)
      .def_readonly("end_step", &Config::end_step)
      .def_readonly("deterministic", &Config::deterministic);
}

}  // namespace gradaudit
