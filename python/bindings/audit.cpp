#include "checks/audit.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "python/bindings/bindings.h"
#include "src/recorders/tracer.h"

namespace gradaudit {

namespace py = pybind11;

namespace {

// A Tracer that probes can reach until it is closed.
class OpenTracer {
 public:
  OpenTracer(const Config& config, const RunPlan& plan, const std::filesystem::path& shelf)
      : tracer_(std::make_shared<Tracer>(config, plan, shelf)),
        enrolment_(std::make_unique<Enrolment>(tracer_, kAuditRecorder)) {}

  Tracer* operator->() const {
    if (!tracer_) throw std::logic_error("this run has ended");
    return tracer_.get();
  }

  Trace close(Facts facts, const std::optional<py::capsule>& tape,
              std::vector<Measurement> measurements, Answers answers) {
    enrolment_.reset();
    Trace trace = (*this)->finish(std::move(facts));
    if (tape) trace.tape = std::move(*tape->get_pointer<Tape>());
    trace.measurements = std::move(measurements);
    trace.answers = std::move(answers);
    tracer_.reset();
    return trace;
  }

 private:
  std::shared_ptr<Tracer> tracer_;
  std::unique_ptr<Enrolment> enrolment_;
};

void bind_facts(py::module_& module) {
  py::class_<Source>(module, "Source")
      .def(py::init<std::string, int, std::string>())
      .def_readonly("file", &Source::file)
      .def_readonly("line", &Source::line)
      .def_readonly("code", &Source::code);

  py::class_<Failure>(module, "Failure")
      .def(py::init<std::optional<int>, std::string, std::string, std::optional<Source>,
                    std::string, bool>(),
           py::arg("step"), py::arg("message"), py::arg("fix"), py::arg("source"),
           py::arg("traceback"), py::arg("is_of_emulation"))
      .def_readonly("message", &Failure::message)
      .def_readonly("traceback", &Failure::traceback);

  py::class_<Update>(module, "Update")
      .def(py::init<std::map<std::string, std::string>, std::optional<Source>, bool,
                    std::set<std::string>>());

  py::class_<GraphBreak>(module, "GraphBreak").def(py::init<std::optional<Source>, std::string>());

  py::class_<Compilation>(module, "Compilation")
      .def(py::init<int, int, int, int, std::set<std::string>, std::vector<GraphBreak>>())
      .def_readonly("graphs_run", &Compilation::graphs_run)
      .def_readonly("graph_breaks", &Compilation::graph_breaks);

  py::class_<Calls>(module, "Calls")
      .def(py::init<>())
      .def_readwrite("first_name", &Calls::first_name)
      .def_readwrite("compared", &Calls::compared)
      .def_readwrite("replays", &Calls::replays)
      .def_readwrite("other_replays", &Calls::other_replays);

  py::class_<Facts>(module, "Facts")
      .def(py::init<>())
      .def_readwrite("backend", &Facts::backend)
      .def_readwrite("device", &Facts::device)
      .def_readwrite("rank", &Facts::rank)
      .def_readwrite("is_script", &Facts::is_script)
      .def_readwrite("stopped", &Facts::stopped)
      .def_readwrite("open_step", &Facts::open_step)
      .def_readwrite("refusals", &Facts::refusals)
      .def_readwrite("lines", &Facts::lines)
      .def_readwrite("samples", &Facts::samples)
      .def_readwrite("has_fixed_batches", &Facts::has_fixed_batches)
      .def_readwrite("has_comm_hook", &Facts::has_comm_hook)
      .def_readwrite("models", &Facts::models)
      .def_readwrite("changed", &Facts::changed)
      .def_readwrite("used_compile_setting", &Facts::used_compile_setting)
      .def_readwrite("replicas", &Facts::replicas)
      .def_readwrite("hides_micro_batches", &Facts::hides_micro_batches)
      .def_readwrite("watched", &Facts::watched)
      .def_readwrite("names", &Facts::names)
      .def_readwrite("results", &Facts::results)
      .def_readwrite("optimized", &Facts::optimized)
      .def_readwrite("replays", &Facts::replays)
      .def_readwrite("captures", &Facts::captures)
      .def_readwrite("watched_late", &Facts::watched_late)
      .def_readwrite("limits", &Facts::limits)
      .def_readwrite("replay_steps", &Facts::replay_steps)
      .def_readwrite("asked_if_capturing", &Facts::asked_if_capturing)
      .def_readwrite("dropouts", &Facts::dropouts)
      .def_readwrite("dropouts_left_out", &Facts::dropouts_left_out)
      .def_readwrite("draws", &Facts::draws)
      .def_readwrite("batch_norms", &Facts::batch_norms)
      .def_readwrite("compilation", &Facts::compilation)
      .def_readwrite("functions", &Facts::functions)
      .def_readwrite("asked_role", &Facts::asked_role)
      .def("add_nodes",
           [](Facts& facts, const std::string& name, int kind, bool before,
              std::vector<std::string> nodes, std::optional<Source> source) {
             (before ? facts.nodes_before : facts.nodes_after)
                 .emplace(Site{name, static_cast<Kind>(kind)},
                          AtenNodes{std::move(nodes), std::move(source)});
           })
      .def_readwrite("failure", &Facts::failure);
}

}  // namespace

void bind_audit(py::module_& module) {
  bind_facts(module);

  py::enum_<Kind>(module, "Kind")
      .value("INPUT", Kind::Input)
      .value("VALUE", Kind::Value)
      .value("GRAD", Kind::Grad)
      .value("PARAM_GRAD", Kind::ParamGrad)
      .value("ACCUMULATED_GRAD", Kind::AccumulatedGrad)
      .value("FINAL_GRAD", Kind::FinalGrad)
      .value("STATE", Kind::State)
      .value("INPUT_GRAD", Kind::InputGrad)
      .value("SURVIVING_GRAD", Kind::SurvivingGrad);

  py::enum_<Role>(module, "Role")
      .value("REFERENCE", Role::Reference)
      .value("CANDIDATE", Role::Candidate)
      .value("BARE", Role::Bare);

  py::enum_<Stage>(module, "Stage")
      .value("NONE", Stage::None)
      .value("DYNAMO", Stage::Dynamo)
      .value("AOT_AUTOGRAD", Stage::AotAutograd)
      .value("INDUCTOR", Stage::Inductor);

  py::class_<Jitter>(module, "Jitter")
      .def(py::init<int, std::uint64_t, int>())
      .def_property_readonly("seed", &Jitter::seed)
      .def_property_readonly("mirrored", &Jitter::mirrored)
      .def_readonly("first_step", &Jitter::first_step)
      .def_readonly("least_eps", &Jitter::least_eps);

  module.attr("LOSS") = kLoss;
  module.attr("NOISE_RUNS") = 2 * kNoisePairs;

  py::class_<RunPlan>(module, "RunPlan")
      .def(py::init([](Role role) { return RunPlan{.role = role}; }))
      .def_readonly("role", &RunPlan::role)
      .def_readwrite("purpose", &RunPlan::purpose)
      .def_readwrite("jitter", &RunPlan::jitter)
      .def_readonly("capturing_steps", &RunPlan::capturing_steps)
      .def_readonly("shares_batches", &RunPlan::shares_batches)
      .def_readonly("without_dropout", &RunPlan::without_dropout)
      .def_property_readonly("is_as_written", &RunPlan::is_as_written)
      .def_readwrite("note_layers", &RunPlan::note_layers)
      .def_readonly("tape_captures", &RunPlan::tape_captures)
      .def_readonly("tape_from", &RunPlan::tape_from)
      .def_readonly("tape_records", &RunPlan::tape_records)
      .def_readonly("writes", &RunPlan::writes)
      .def_readonly("probe_losses", &RunPlan::probe_losses)
      .def_readonly("probe_input_grads", &RunPlan::probe_input_grads)
      .def_readonly("anchoring", &RunPlan::anchoring)
      .def_readwrite("saved_calls", &RunPlan::saved_calls)
      .def_readwrite("placing", &RunPlan::placing)
      .def_readonly("following", &RunPlan::following)
      .def_readonly("inquiry", &RunPlan::inquiry)
      .def_readonly("loss_factor", &RunPlan::loss_factor)
      .def_readwrite("stage", &RunPlan::stage)
      .def_property(
          "log_records", [](const RunPlan& plan) { return plan.limits.records; },
          [](RunPlan& plan, std::size_t records) { plan.limits.records = records; })
      .def_readwrite("last_step", &RunPlan::last_step);

  py::class_<OpenTracer>(module, "Tracer")
      .def(py::init<const Config&, const RunPlan&, const std::filesystem::path&>())
      .def("selects", [](OpenTracer& tracer, const std::string& name,
                         int kind) { return tracer->selects({name, static_cast<Kind>(kind)}); })
      .def("place",
           [](OpenTracer& tracer, const std::string& name, int kind,
              std::optional<Placement> placement) {
             tracer->place({name, static_cast<Kind>(kind)}, std::move(placement));
           })
      .def("begin_step",
           [](OpenTracer& tracer, std::optional<int> index) { tracer->begin_step(index); })
      .def("end_start", [](OpenTracer& tracer) { tracer->end_start(); })
      .def("end_step", [](OpenTracer& tracer,
                          std::optional<Update> update) { tracer->end_step(std::move(update)); })
      .def("catch_up", [](OpenTracer& tracer) { tracer->catch_up(); })
      .def("take_anchors",
           [](OpenTracer& tracer, bool of_start) { return tracer->take_anchors(of_start); })
      .def("write", [](OpenTracer& tracer, RunWriter& writer,
                       Facts facts) { tracer->write(writer, std::move(facts)); })
      .def("close", &OpenTracer::close);

  module.def(
      "audit",
      [](const Config& config, const py::function& run, const py::function& expect,
         bool has_other_reference, bool is_script, std::uint64_t anchor_bytes) {
        const auto runner = [&run](const RunPlan& plan) {
          const py::object trace = run(py::cast(plan, py::return_value_policy::copy));
          return std::move(trace.cast<Trace&>());
        };
        const auto herald = [&expect](const RunPlan& plan) {
          expect(py::cast(plan, py::return_value_policy::copy));
        };
        return audit(config, runner, {has_other_reference, is_script, anchor_bytes}, herald);
      },
      py::arg("config"), py::arg("run"), py::arg("expect"), py::arg("has_other_reference"),
      py::arg("is_script"), py::arg("anchor_bytes"));
}

}  // namespace gradaudit
