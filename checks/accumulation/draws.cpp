#include "checks/accumulation/draws.h"

#include <algorithm>

#include "checks/accumulation/batches.h"
#include "checks/runs/other_data.h"

namespace gradaudit {
namespace {

// Attention and cuDNN's RNNs count as random ops whatever their dropout is.
bool turns_draws_off(const Setting& setting) {
  if (setting.name == "train" || setting.name == "training") return setting.text == "False";
  return (setting.name == "p" || setting.name.starts_with("dropout")) && setting.text == "0.0";
}

// Each random op of a step, with the shape of its result.
std::vector<std::pair<std::string, Shape>> draws_in(const Tape& tape, int step) {
  std::vector<std::pair<std::string, Shape>> draws;
  const Timeline timeline(tape);
  for (const Moment& moment : timeline.moments()) {
    const Op& op = *moment.op;
    if (!moment.in(step) || !op.is_random || op.outputs.empty()) continue;
    if (std::ranges::none_of(op.settings, turns_draws_off)) {
      draws.emplace_back(op.name, op.outputs[0].shape);
    }
  }
  return draws;
}

bool draws_in_model(const Trace& trace) {
  return trace.facts.draws || !trace.facts.dropouts.empty();
}

}  // namespace

// Facts cost no run, and know of Python's and NumPy's generators. Tapes know of a generator of the
// loop's own, and of draws before the model is called, which may well be the same in both runs.
bool draw_differently(const Baseline& baseline, int step, Explainer& explainer) {
  if (draws_in_model(*baseline.reference)) return true;
  // The candidate may draw between its micro-batches what the reference draws before its batch.
  const Trace& candidate = *baseline.probed.trace;
  if (candidate.facts.draws &&
      !outputs_agree(*baseline.reference->find_step(step), *candidate.find_step(step)))
    return true;
  const Tape* whole = explainer.tape(Role::Reference, step);
  if (whole == nullptr) return draws_in_model(candidate);
  const auto expected = draws_in(*whole, step);
  if (expected.empty()) return false;
  const Tape* split = explainer.tape(Role::Candidate, step);
  return split == nullptr || draws_in(*split, step) != expected;
}

std::optional<Obstacle> incomparable(const Baseline& baseline, const Root& root,
                                     Explainer& explainer) {
  const Outcome& fault = *root.outcome;
  if (fault.before_step || gradients_agree(root) || lost_samples(baseline, fault.step)) return {};
  if (!draw_differently(baseline, fault.step, explainer))
    return other_samples(baseline, fault.step);
  return Obstacle{
      "the micro-batches get other random numbers than the whole batch, as when dropout draws "
      "other masks, so their gradients cannot be compared",
      "for this audit, set every dropout rate to 0, and draw any other random numbers once for the "
      "whole batch; or leave out the reference to check the sums alone",
      Obstacle::Sort::Comparison};
}

}  // namespace gradaudit
