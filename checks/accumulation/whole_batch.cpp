#include "checks/accumulation/whole_batch.h"

#include <algorithm>
#include <utility>

#include "checks/accumulation/batches.h"
#include "checks/accumulation/draws.h"
#include "checks/accumulation/groups.h"
#include "checks/accumulation/lines.h"
#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Whether a weight is off, and not plainly by more than any rounding. Only that takes noise runs.
bool is_in_doubt(const std::vector<Window>& windows, const std::vector<Window>& wholes,
                 const Step& step, double rounding) {
  constexpr double kPlainInFloat32 = 0.05;
  const bool is_wide = coarsest_eps(step) < info(DType::Float16).eps;
  return check_weights(windows, wholes, step.index, rounding) &&
         !(is_wide && check_weights(windows, wholes, step.index, kPlainInFloat32));
}

}  // namespace

WholeBatch::Sides::Sides(const Trace& split_run, const Trace& whole_run, int step)
    : parts(find_windows(split_run, *split_run.find_step(step)), split_run, step),
      wholes(find_windows(whole_run, *whole_run.find_step(step)), whole_run, step) {}

std::vector<Finding> WholeBatch::wrong_weights(const Step& step,
                                               const std::set<std::string>& broken) {
  const Sides sides(*baseline_.probed.trace, *baseline_.reference, step.index);
  const std::vector<Window>& wholes = sides.wholes.windows();
  std::vector<Finding> findings;
  for (std::vector<Window>& windows : by_turn(without(broken, sides.parts.windows()), wholes)) {
    // After an allowed finding, it fits again without the parameters that the allowance covers.
    while (std::optional<Finding> finding = first_wrong(windows, wholes, step)) {
      if (const int ranks = sides.parts.ranks(); ranks > 1) {
        finding->details.push_back(
            {"ranks", concat("these are the micro-batches of ", ranks, " ranks, rank by rank")});
      }
      findings.push_back(*finding);
      if (!finding->cause || !is_allowed(config_, *finding)) return findings;
      std::erase_if(windows, [this, cause = *finding->cause](const Window& window) {
        return allows(config_, cause, window.name);
      });
    }
  }
  return findings;
}

double WholeBatch::rounding_of(const std::vector<Window>& windows,
                               const std::vector<Window>& wholes, const Step& step) {
  const double eps = coarsest_eps(step);
  if (!is_in_doubt(windows, wholes, step, eps)) return eps;
  return std::max(eps,
                  weight_noise_.slack(windows, step.index, departure_of_weights(windows, wholes)));
}

std::optional<Finding> WholeBatch::first_wrong(const std::vector<Window>& windows,
                                               const std::vector<Window>& wholes,
                                               const Step& step) {
  const Step& whole = *baseline_.reference->find_step(step.index);
  const bool same_forward = outputs_agree(whole, step);
  const bool mixes =
      !same_forward && mixing_module(config_, whole, step, baseline_.reference->facts.batch_norms);
  const double rounding = rounding_of(windows, wholes, step);
  std::optional<Finding> finding = mixes ? check_size(windows, wholes, step.index)
                                         : check_weights(windows, wholes, step.index, rounding);
  if (const auto resolution = mixes ? std::nullopt : resolution_of(windows, wholes, rounding)) {
    resolutions_.push_back(*resolution);
  }
  const bool is_plain = finding.has_value();
  if (!finding) finding = hidden_factor(windows, wholes, step, rounding);
  // Random draws can bring about any weights.
  if (!finding || (!same_forward && draw_differently(baseline_, step.index, explainer_))) return {};
  if (!is_plain || finding->cause != Cause::GradScaled || is_allowed(config_, *finding))
    return finding;
  if (explain_by_scaler(explainer_, *finding) || !may_be_clipped(windows, wholes)) return finding;
  return apart_from_clipping(std::move(*finding), windows, wholes, step);
}

// Each optimizer may clip its own parameters, so a factor may hide in some of them alone.
std::optional<Finding> WholeBatch::hidden_factor(const std::vector<Window>& windows,
                                                 const std::vector<Window>& wholes,
                                                 const Step& step, double rounding) {
  const auto look = [&](const std::vector<Window>& group, double slack) -> std::optional<Finding> {
    if (!may_hide_factor(group, wholes, std::max(rounding, slack))) return {};
    Rerun rerun = weigh_unclipped(group, step, slack);
    if (rerun.finding) rerun.finding->message += "; clipping hides that for now";
    if (!rerun.has_fit && !obstacle_) {
      obstacle_ = {concat("in step ", step.index,
                          ", the micro-batches add up to a multiple of the whole batch's gradient, "
                          "and clipping would hide whether that is divided out"),
                   "turn clipping off for this audit", Obstacle::Sort::Comparison};
    }
    return rerun.finding;
  };
  const Groups groups = by_multiple(windows, wholes);
  if (groups.size() > 1) {
    for (const std::vector<Window>& group : groups) {
      if (std::optional<Finding> finding = look(group, kGroupWidth)) return finding;
    }
  }
  return look(windows, 0);
}

// Clipping may hide a part of a factor, or be all of it.
Finding WholeBatch::apart_from_clipping(Finding finding, const std::vector<Window>& windows,
                                        const std::vector<Window>& wholes, const Step& step) {
  Rerun rerun = weigh_unclipped(windows, step, 0);
  if (rerun.finding) return std::move(*rerun.finding);
  if (!rerun.has_fit || !check_weights(windows, wholes, step.index, 2 * rerun.rounding))
    return finding;
  if (const std::optional<Source> line = line_of_clipping(explainer_, finding)) {
    finding.source = line;
    finding.message += "; the two agree where nothing is clipped";
    finding.fix = "clip both alike: once for each update, and to the same norm";
  }
  return finding;
}

WholeBatch::Rerun WholeBatch::weigh_unclipped(const std::vector<Window>& windows, const Step& step,
                                              double rounding) {
  if (!std::exchange(has_asked_unclipped_, true))
    unclipped_ = run_unclipped(baseline_, runs_, step);
  if (!unclipped_ || unclipped_->whole->find_step(step.index) == nullptr ||
      unclipped_->split->find_step(step.index) == nullptr) {
    return {};
  }
  const Sides sides(*unclipped_->split, *unclipped_->whole, step.index);
  std::vector<Window> same = sides.parts.windows();
  std::erase_if(same,
                [&windows](const Window& one) { return counterpart(one, windows) == nullptr; });
  const std::vector<Window>& wholes = sides.wholes.windows();
  rounding = std::max(rounding, unclipped_->rounding);
  if (is_in_doubt(same, wholes, step, rounding)) {
    const Shift departure = departure_of_weights(same, wholes);
    rounding = std::max(rounding, weight_noise_.slack(windows, step.index, departure));
  }
  return {has_fit(same, wholes), rounding, check_weights(same, wholes, step.index, rounding)};
}

}  // namespace gradaudit
