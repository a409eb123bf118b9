#include "checks/doubts.h"

#include <algorithm>
#include <cmath>

#include "checks/compare/steps.h"
#include "checks/runs/repetition.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr auto kSort = Obstacle::Sort::Comparison;

std::optional<Obstacle> other_skips(const Baseline& baseline, const Root& root) {
  const Outcome& fault = *root.outcome;
  // A finite gradient that is wrong may well be why one run overflows later in its step.
  const bool may_follow = fault.site().kind == Kind::State ||
                          (is_gradient(fault.site().kind) && fault.mismatch != Mismatch::Values);
  for (const Step& step : baseline.reference->steps) {
    if (step.index > fault.step || (step.index == fault.step && (!may_follow || fault.before_step)))
      break;
    if (!skip_differently(*baseline.reference, *root.side->trace, step.index)) continue;
    return Obstacle{
        concat("the runs' scalers skipped different updates: in step ", step.index, ", only the ",
               overflows(step) ? "reference" : "candidate", " overflowed"),
        "for this audit, lower the GradScaler's init_scale until no step overflows", kSort};
  }
  return std::nullopt;
}

// Eager makes such a draw in every step, and a graph only once, so all later ones are others.
std::optional<Obstacle> host_draws(const Baseline& baseline, const Finding& finding) {
  if (finding.cause != Cause::DifferentInputs && finding.cause != Cause::Randomness) return {};
  const std::vector<Op>& ops = baseline.probed.trace->tape.ops;
  const auto draw = std::ranges::find_if(ops, [](const Op& op) {
    return op.is_random && op.escaped && !op.outputs.empty() && op.outputs[0].on_host;
  });
  if (draw == ops.end() || draw->source == finding.source) return {};
  return Obstacle{
      concat("the captured code draws from the CPU's generator, with ", draw->name,
             ", and no replay does; the draws after it are therefore not eager's"),
      "give the data a generator of its own, or take that draw out of the captured code", kSort};
}

// The last output before the step's first gradient; null if there is none.
const Record* output_of(const Step& step) {
  const Record* last = nullptr;
  for (const Record& record : step.records) {
    if (is_gradient(record.site.kind)) break;
    if (record.site.kind == Kind::Value) last = &record;
  }
  return last;
}

// The first later step with the same output, which takes the same data and the same weights.
std::optional<int> recurrence(const Record& output, const Trace& trace) {
  for (const Step& step : trace.steps) {
    const Record* other = step.index > 0 ? output_of(step) : nullptr;
    if (other != nullptr && other->fingerprint.hash == output.fingerprint.hash) return step.index;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Obstacle> unmeasured_rounding(const Baseline& baseline, const Outcome& fault,
                                            double eps) {
  if (baseline.noise_failure.empty() || fault.mismatch != Mismatch::Values || fault.limit > 0)
    return {};
  if (fault.before_step && fault.step == 0) return {};
  if (fault.error >= std::sqrt(eps)) return {};
  return Obstacle{
      concat(describe(fault.site()), " is off by ", scientific(fault.error),
             ", and rounding could not be measured: ", baseline.noise_failure),
      baseline.has_bare
          ? "let the loop run when its ops round otherwise, or give a tolerance in place of auto"
          : "record the reference with --noise, or give a tolerance in place of auto",
      kSort};
}

std::optional<Obstacle> doubt_of(const Baseline& baseline, const Root& root,
                                 const Finding& finding) {
  const Outcome& fault = *root.outcome;
  if (finding.cause == Cause::Nondeterministic && root.side->trace->facts.device == "cpu" &&
      is_other_data(fault, *baseline.reference)) {
    Obstacle obstacle = obstacle_of({fault.step, false, fault.site()});
    obstacle.message = concat("the loop does not repeat itself: in two runs of the candidate, ",
                              describe(fault.site()), " differs in step ", fault.step);
    return obstacle;
  }
  if (auto obstacle = host_draws(baseline, finding)) return obstacle;
  if (finding.is_certain) return {};
  if (auto obstacle = other_skips(baseline, root)) return obstacle;
  if (!is_only_a_phase(finding) || baseline.noise_failure.empty()) return {};
  return unmeasured_rounding(baseline, fault,
                             coarsest_eps(*baseline.reference->find_step(fault.step)));
}

std::optional<Obstacle> one_sided_warm_up(const Baseline& baseline) {
  const Trace& candidate = *baseline.probed.trace;
  const Step* start = baseline.reference->find_step(0);
  const Record* output =
      start != nullptr && candidate.facts.is_script ? output_of(*start) : nullptr;
  if (output == nullptr || recurrence(*output, *baseline.reference)) return {};
  const std::optional<int> updates = recurrence(*output, candidate);
  if (!updates || makes_no_update(candidate, candidate.steps[0])) return {};
  return Obstacle{concat("the script starts over after a warm-up of ", counted(*updates, "update"),
                         ", and the reference makes none, so their steps are not the same"),
                  "let the reference make that warm-up too, without the capture", kSort};
}

}  // namespace gradaudit
