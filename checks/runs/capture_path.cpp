#include "checks/runs/capture_path.h"

#include "checks/report/coverage.h"
#include "src/text.h"

namespace gradaudit {
namespace {

Parity compare_paths(const Config& config, TracePtr usual, TracePtr other) {
  return compare_runs(config, std::move(usual), std::move(other), std::make_shared<Trace>());
}

TracePtr run_variant(Runs& runs, Variant variant, const char* purpose) {
  runs.set_variant(std::move(variant));
  return runs.run({.purpose = purpose});
}

}  // namespace

std::optional<Finding> asked_note(const Facts& candidate) {
  if (!candidate.asked_if_capturing) return std::nullopt;
  return Finding{.message =
                     "the model asks whether it is being captured, and may take another path then; "
                     "the results agree"};
}

std::optional<CapturePath> follow_capture_path(const Config& config, Runs& runs, Parity& parity) {
  const Facts& facts = parity.probed.trace->facts;
  if (!facts.asked_if_capturing || facts.replay_steps.empty() || !first_root(parity)) return {};
  const Variant capturing{.capturing_steps = facts.replay_steps};
  const TracePtr other = run_variant(runs, capturing, "reference, on the capture's path");
  runs.set_variant({});
  Parity paths = compare_paths(config, parity.reference, other);
  const std::optional<Root> fork = first_root(paths);
  if (other->facts.failure) return {};
  if (!fork) {
    runs.set_variant(capturing);  // Its ops are still the better match for the candidate's tape.
    return {};
  }
  CapturePath path{.note = {.step = fork->outcome->step, .site = fork->outcome->site()}};
  path.note.message =
      "the model runs other ops while it is captured, and they agree with eager's within tolerance";

  allow_for_rounding(config, runs, paths);
  if (first_root(paths)) {
    // Another attention kernel draws other dropout masks from the same seed.
    const TracePtr plain =
        run_variant(runs, {.without_dropout = true}, "reference, without dropout");
    const TracePtr plain_other = run_variant(runs, {facts.replay_steps, true},
                                             "reference, on the capture's path, without dropout");
    runs.set_variant({.without_dropout = true});
    const std::vector<double>& dropouts = plain->facts.dropouts_left_out;
    const bool same_dropout = !dropouts.empty() &&
                              dropouts == plain_other->facts.dropouts_left_out &&
                              !plain->facts.failure && !plain_other->facts.failure;
    if (same_dropout) {
      paths = compare_paths(config, plain, plain_other);
      allow_for_rounding(config, runs, paths);
    }
    runs.set_variant({});
    if (first_root(paths)) return {};
    path.note.message += " once dropout is off; with it they draw other masks, at the same rates";
  }
  path.sensitivity = measure_sensitivity(paths.probed.comparison);
  runs.set_variant(capturing);
  parity = compare_runs(config, other, parity.probed.trace, parity.bare.trace);
  return path;
}

}  // namespace gradaudit
