#include "checks/runs/capture_path.h"

#include "checks/runs/rounding.h"

namespace gradaudit {
namespace {

// `usual` and `other` are runs of the two plans.
Baseline compare_paths(const Config& config, Loops loops, const RunPlan& plan,
                       const RunPlan& capturing, TracePtr usual, TracePtr other) {
  Baseline paths{.loops = loops,
                 .reference_plan = plan,
                 .probed_plan = capturing,
                 .writes = plan.writes,
                 .has_input_grads = plan.probe_input_grads,
                 .reference = std::move(usual),
                 .probed = {.trace = std::move(other)}};
  paths.compare(config);
  return paths;
}

bool has_finished(const TracePtr& trace) {
  return trace && !trace->facts.failure;
}

// Another attention kernel draws other dropout masks from the same seed. Nothing unless both paths
// have dropout, at the same rates.
std::optional<Baseline> paths_without_dropout(const Config& config, Loops loops, Runs& runs,
                                              RunPlan usual, RunPlan capturing) {
  usual.purpose = "reference, without dropout";
  capturing.purpose += ", without dropout";
  usual.without_dropout = capturing.without_dropout = true;
  const TracePtr plain = runs.run(usual);
  const TracePtr other = runs.run(capturing);
  if (!has_finished(plain) || !has_finished(other)) return std::nullopt;
  const std::vector<double>& rates = plain->facts.dropouts_left_out;
  if (rates.empty() || rates != other->facts.dropouts_left_out) return std::nullopt;
  return compare_paths(config, loops, usual, capturing, plain, other);
}

// Returns the note, if the baseline has a new reference.
std::optional<Finding> follow(const Config& config, Runs& runs, Baseline& baseline) {
  const RunPlan usual = baseline.plan(Role::Reference, "reference");
  RunPlan capturing = baseline.plan(Role::Reference, "reference, on the capture's path");
  capturing.capturing_steps = baseline.probed.trace->facts.replay_steps;
  const TracePtr other = runs.run(capturing);
  if (!has_finished(other)) return std::nullopt;
  Baseline paths =
      compare_paths(config, baseline.loops, usual, capturing, baseline.reference, other);
  const std::optional<Root> fork = first_root(paths);
  if (!fork) {
    // Its ops are still the better match for the candidate's tape.
    baseline.reference_plan = std::move(capturing);
    return std::nullopt;
  }
  Finding note{.step = fork->outcome->step, .site = fork->outcome->site()};
  note.message =
      "the model runs other ops while it is captured, and they agree with eager's within tolerance";

  allow_for_rounding(config, runs, paths);
  if (paths.unrepeated) return std::nullopt;
  if (first_root(paths)) {
    auto plain = paths_without_dropout(config, baseline.loops, runs, usual, capturing);
    if (!plain) return std::nullopt;
    paths = std::move(*plain);
    allow_for_rounding(config, runs, paths);
    if (first_root(paths) || paths.unrepeated) return std::nullopt;
    note.message += " once dropout is off; with it they draw other masks, at the same rates";
  }
  baseline.reference_plan = std::move(capturing);
  baseline.reference = other;
  baseline.path_sensitivity = paths.sensitivity();
  baseline.compare(config);
  return note;
}

}  // namespace

void follow_capture_path(const Config& config, Runs& runs, Baseline& baseline, Casebook& casebook) {
  const Facts& facts = baseline.probed.trace->facts;
  if (!facts.asked_if_capturing || baseline.other_data) return;
  const bool may_explain = !facts.replay_steps.empty() && baseline.lost() == 0 &&
                           !baseline.pairing.whole_batch && first_root(baseline);
  if (auto note = may_explain ? follow(config, runs, baseline) : std::nullopt) {
    casebook.notes.push_back(std::move(*note));
  } else {
    casebook.notes_on_a_pass.push_back(
        {.message = "the model asks whether it is being captured, and may take another path then; "
                    "the results agree"});
  }
}

}  // namespace gradaudit
