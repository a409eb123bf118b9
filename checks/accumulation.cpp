#include "checks/accumulation.h"

#include <algorithm>
#include <set>

#include "checks/accumulation/batches.h"
#include "checks/accumulation/reduction.h"
#include "checks/accumulation/weights.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// The line that wrote or dropped `.grad` just before a micro-batch.
std::optional<Source> touching_line(const BrokenSum& broken, const Site& site, int step,
                                    const Tape& tape) {
  const Timeline timeline(tape);
  const auto before = timeline.probe(site, step, broken.micro_batch - 1);
  const auto after = timeline.probe(site, step, broken.micro_batch);
  if (broken.micro_batch == 0 || !before || !after) return std::nullopt;
  const StorageId storage = before->use->storage;
  for (std::size_t at = before->at; at < after->at; ++at) {
    const Op& op = *timeline.moments()[at].op;
    if (!op.is_view && !op.in_backward &&
        std::ranges::count(op.outputs, storage, &Use::storage) > 0) {
      return op.source;
    }
  }
  const auto released = tape.released.find(storage);
  if (storage == after->use->storage || released == tape.released.end()) return std::nullopt;
  return released->second;
}

std::optional<Finding> broken_sum(const std::vector<Window>& windows, const Step& step,
                                  Explainer& explainer) {
  std::optional<BrokenSum> broken = check_sums(windows, step.index);
  if (!broken) return std::nullopt;
  const Site site = broken->finding.site.value_or(Site{});
  broken->finding.source =
      touching_line(*broken, site, step.index, explainer.tape(Role::Candidate, step.index));
  return std::move(broken->finding);
}

// Parameters whose sum is broken on purpose, as in a running mean: it ends at the whole batch's
// gradient, far nearer than the break would leave it.
std::set<std::string> summed_otherwise(const std::vector<Window>& windows,
                                       const std::vector<Window>& wholes) {
  constexpr double kLargestRest = 0.05;
  std::set<std::string> names;
  for (const Window& window : windows) {
    if (window.first_break() < 0 || window.final == nullptr) continue;
    if (std::ranges::count(window.batches, Link::Doubles, &MicroBatch::link) > 0) continue;
    const auto whole = std::ranges::find(wholes, window.name, &Window::name);
    if (whole == wholes.end() || whole->first_break() >= 0 || whole->final == nullptr) continue;
    const double error = distance(whole->final->fingerprint, window.final->fingerprint).relative();
    if (error < kLargestRest * std::min(rounding_loss(window), 1.0)) names.insert(window.name);
  }
  return names;
}

std::vector<Window> without(const std::set<std::string>& names, std::vector<Window> windows) {
  std::erase_if(windows, [&names](const Window& window) { return names.contains(window.name); });
  return windows;
}

}  // namespace

std::optional<Finding> find_accumulation_fault(const Parity& parity, int last_step,
                                               Explainer& explainer) {
  const Trace& candidate = *parity.probed.trace;
  for (const Step& step : candidate.steps) {
    if (step.index > last_step) break;
    const std::vector<Window> windows = find_windows(candidate, step);
    const Step* whole = parity.reference->find_step(step.index);
    if (!candidate.facts.has_other_reference || whole == nullptr) {
      if (auto finding = broken_sum(windows, step, explainer)) return finding;
      continue;
    }
    const std::vector<Window> whole_windows = find_windows(*parity.reference, *whole);
    const auto excused = summed_otherwise(windows, whole_windows);
    if (auto finding = broken_sum(without(excused, windows), step, explainer)) return finding;
    const PooledWindows parts(windows, candidate, step.index);
    const PooledWindows wholes(whole_windows, *parity.reference, step.index);
    auto finding = check_weights(without(excused, parts.windows()), wholes.windows(), step.index,
                                 coarsest_eps(step));
    if (!finding) continue;
    if (parts.ranks() > 1) {
      finding->details.push_back({"ranks", concat("these are the micro-batches of ", parts.ranks(),
                                                  " ranks, rank by rank")});
    }
    return finding;
  }
  return std::nullopt;
}

void explain_by_sums(const Parity& parity, Explainer& explainer, Finding& finding) {
  if (!finding.step || !finding.site || !is_parameter_gradient(finding.site->kind)) return;
  const Step* expected = parity.reference->find_step(*finding.step);
  const Step* got = parity.probed.trace->find_step(*finding.step);
  if (expected == nullptr || got == nullptr || finding.site->kind == Kind::ParamGrad) return;
  if (check_sums(find_windows(*parity.reference, *expected), expected->index)) return;
  const std::optional<Finding> sums =
      broken_sum(find_windows(*parity.probed.trace, *got), *got, explainer);
  if (!sums) return;
  finding.evidence.update(sums->evidence);
  finding.details.insert(finding.details.begin(), sums->details.begin(), sums->details.end());
  if (finding.cause == Cause::ReboundTensor) return;
  finding.cause = sums->cause;
  finding.message = sums->message;
  finding.fix = sums->fix;
  finding.source = sums->source;
}

std::optional<Obstacle> dropout_obstacle(Runs& runs, const Trace& reference, const Root& root) {
  if (root.outcome->before_step) return std::nullopt;
  bool has_dropout = !reference.facts.dropouts.empty();
  if (runs.can_run()) {  // A run also finds calls of the function, and no layer that is never used.
    runs.set_variant({.without_dropout = true});
    const TracePtr plain =
        runs.run({.purpose = "reference, to look for dropout", .last_step = root.outcome->step});
    runs.set_variant({});
    has_dropout = !plain->facts.dropouts_left_out.empty();
  }
  if (!has_dropout) return std::nullopt;
  return Obstacle{
      "dropout draws other masks for micro-batches than for the whole batch, so their gradients "
      "cannot be compared",
      "set every dropout rate to 0 for this audit, or leave out the reference to check the sums "
      "alone"};
}

std::optional<Obstacle> no_accumulation_obstacle(const Trace& reference, const Trace& candidate) {
  if (candidate.facts.hides_micro_batches && candidate.facts.has_other_reference) return {};
  for (const Step& step : candidate.steps) {
    const auto accumulates = [](const Window& window) { return window.batches.size() > 1; };
    if (std::ranges::any_of(find_windows(candidate, step), accumulates)) return std::nullopt;
    // A loop may add up losses, or gradients that it holds itself. Their result was compared.
    const Step* whole = reference.find_step(step.index);
    if (candidate.facts.has_other_reference && whole != nullptr && is_split(*whole, step)) {
      return std::nullopt;
    }
  }
  return Obstacle{"no step was seen to add two finite micro-batches into one update",
                  "put all micro-batches of an update in one run.step(), and keep the kinds "
                  "param_grad, accumulated_grad and final_grad probed"};
}

std::optional<Finding> accumulator_note(const Trace& candidate) {
  std::optional<Finding> note;
  if (!candidate.ranks.empty()) return note;  // A reduction would pass for the accumulator's loss.
  double worst = 0;
  const auto is_narrow_sum = [](const Record& record) {
    return record.site.kind == Kind::AccumulatedGrad && info(record.dtype).size <= 2;
  };
  for (const Step& step : candidate.steps) {
    if (std::ranges::none_of(step.records, is_narrow_sum)) continue;
    for (const Window& window : find_windows(candidate, step)) {
      const Record& sum = *window.batches.back().sum;
      if (!is_narrow_sum(sum) || window.first_break() >= 0 || rounding_loss(window) <= worst)
        continue;
      worst = rounding_loss(window);
      note = Finding{.step = step.index,
                     .site = sum.site,
                     .message = concat("summing ", window.batches.size(), " micro-batches in ",
                                       info(sum.dtype).name, " lost up to ", scientific(worst),
                                       " of a gradient"),
                     .fix = "accumulate in float32",
                     .evidence = {{"lost", number(worst)}}};
    }
  }
  return note;
}

}  // namespace gradaudit
