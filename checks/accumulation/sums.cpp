#include "checks/accumulation/sums.h"

#include <algorithm>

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

}  // namespace

Finding with_line(BrokenSum broken, Explainer& explainer) {
  const int step = broken.finding.step.value_or(0);
  if (const Tape* tape = explainer.tape(Role::Candidate, step)) {
    broken.finding.source =
        touching_line(broken, broken.finding.site.value_or(Site{}), step, *tape);
  }
  return std::move(broken.finding);
}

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

void explain_by_sums(const Baseline& baseline, Explainer& explainer, Finding& finding) {
  if (!finding.step || !finding.site || !is_parameter_gradient(finding.site->kind)) return;
  const Step* expected = baseline.reference->find_step(*finding.step);
  const Step* got = baseline.probed.trace->find_step(*finding.step);
  if (expected == nullptr || got == nullptr || finding.site->kind == Kind::ParamGrad) return;
  if (check_sums(find_windows(*baseline.reference, *expected), expected->index)) return;
  auto broken = check_sums(find_windows(*baseline.probed.trace, *got), got->index);
  if (!broken) return;
  const Finding sums = with_line(std::move(*broken), explainer);
  finding.evidence.update(sums.evidence);
  finding.details.insert(finding.details.begin(), sums.details.begin(), sums.details.end());
  if (finding.cause == Cause::ReboundTensor) return;
  finding.cause = sums.cause;
  finding.message = sums.message;
  finding.fix = sums.fix;
  finding.source = sums.source;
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
