#include "checks/accumulation/sums.h"

#include <algorithm>

#include "checks/accumulation/lines.h"
#include "src/text.h"

namespace gradaudit {

void explain_by_sums(const Baseline& baseline, Explainer& explainer, Finding& finding) {
  if (!finding.step || !finding.site || !is_parameter_gradient(finding.site->kind)) return;
  const Step* expected = baseline.reference->find_step(*finding.step);
  const Step* got = baseline.probed.trace->find_step(*finding.step);
  if (expected == nullptr || got == nullptr || finding.site->kind == Kind::ParamGrad) return;
  if (check_sums(find_windows(*baseline.reference, *expected), expected->index)) return;
  auto broken = check_sums(find_windows(*baseline.probed.trace, *got), got->index);
  if (!broken) return;
  Finding& sums = broken->finding;
  sums.source = line_of_break(*broken, explainer);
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
