#include "checks/runs/repetition.h"

#include <algorithm>

#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr int kRerunsForData = 6;

// A sum that cancels is as noisy as it is large, so the first difference alone does not decide.
constexpr int kDifferencesAsked = 3;

bool is_rounding_sized(const Outcome& outcome, double eps) {
  return outcome.mismatch == Mismatch::Values && outcome.error <= std::max(1e-4, 4 * eps);
}

Unrepeated place_of(const Outcome& outcome) {
  return {outcome.step, outcome.before_step, outcome.site()};
}

// Data that a step computes has some jitter of its own.
bool is_more_than_jitter(const Outcome& outcome, const Trace& reference) {
  constexpr double kLeastError = 0.1;
  return outcome.error > kLeastError && is_other_data(outcome, reference);
}

// The hashes of all that may be data.
std::vector<std::uint64_t> inputs_before_results(const Trace& trace) {
  std::vector<std::uint64_t> hashes;
  for (const Step& step : trace.steps) {
    for (const Record& record : step.records) {
      if (record.site.kind == Kind::Value) break;
      if (record.site.kind == Kind::Input) hashes.push_back(record.fingerprint.hash);
    }
  }
  return hashes;
}

bool is_auto(const Config& config, const Site& site) {
  return select(config, site).value_or(Tolerance{}).mode == Tolerance::Mode::Auto;
}

}  // namespace

bool is_other_data(const Outcome& outcome, const Trace& reference) {
  return outcome.faulty() && outcome.whole() && !outcome.before_step &&
         is_fed(outcome.reference, *reference.find_step(outcome.step)) &&
         !is_rounding_sized(outcome, info(outcome.reference->dtype).eps);
}

std::optional<Unrepeated> find_unrepeated(const Config& config, const Trace& first,
                                          const Trace& second) {
  if (are_identical(first, second)) return std::nullopt;
  const Comparison comparison = compare(config, first, second);
  int asked = 0;
  bool began_as_rounding = false;
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.faulty()) continue;
    if (!is_auto(config, outcome.site())) return place_of(outcome);
    if (began_as_rounding) continue;
    if ((outcome.before_step && config.first_step == 0) || is_other_data(outcome, first)) {
      return place_of(outcome);
    }
    began_as_rounding = is_rounding_sized(outcome, coarsest_eps(*first.find_step(outcome.step)));
    if (!began_as_rounding && ++asked == kDifferencesAsked) break;
  }
  if (began_as_rounding || asked == 0) return std::nullopt;
  return place_of(*comparison.first_fault());
}

std::optional<Unrepeated> find_unrepeated_start(const Config& config, const Trace& reference,
                                                const Trace& jittered) {
  const Comparison comparison = compare(config, reference, jittered);
  const Outcome* first = comparison.first_fault();
  if (first == nullptr || first->step > 0) return std::nullopt;
  if (!first->before_step && !is_more_than_jitter(*first, reference)) return std::nullopt;
  return place_of(*first);
}

bool may_be_data(const Root& root, const Baseline& baseline) {
  return root.side == &baseline.bare || is_other_data(*root.outcome, *baseline.reference);
}

bool has_other_data(const Config& config, const Trace& reference, const Trace& jittered) {
  return inputs_before_results(reference) != inputs_before_results(jittered) &&
         std::ranges::any_of(
             compare(config, reference, jittered).outcomes,
             [&](const Outcome& outcome) { return is_more_than_jitter(outcome, reference); });
}

RunPlan rerun_plan(const Baseline& baseline) {
  return baseline.plan(Role::Reference, "reference, again");
}

void rerun_reference(const Config& config, Runs& runs, Baseline& baseline, bool for_data) {
  for (int done = 0; done < (for_data ? kRerunsForData : 1) && !baseline.unrepeated; ++done) {
    const TracePtr rerun = runs.run(rerun_plan(baseline));
    if (!rerun) return;
    baseline.unrepeated = find_unrepeated(config, *baseline.reference, *rerun);
    if (!baseline.rerun) baseline.rerun = rerun;
  }
}

std::optional<Unrepeated> find_lasting_change(const Config& config, Runs& runs,
                                              const Baseline& baseline) {
  constexpr double kShareOfEps = 0.4;
  const Comparison comparison = compare(config, *baseline.reference, *baseline.rerun);
  const Outcome* first = comparison.first_fault();
  if (first == nullptr) return std::nullopt;
  const double eps = coarsest_eps(*baseline.reference->find_step(first->step));
  if (first->error <= std::max(1e-4, kShareOfEps * eps)) return std::nullopt;
  const TracePtr third = runs.run(rerun_plan(baseline));
  if (!third || !compare(config, *baseline.rerun, *third).bitwise()) return std::nullopt;
  return place_of(*first);
}

Obstacle obstacle_of(const Unrepeated& unrepeated) {
  const char* fix =
      "undo what a run leaves behind, such as a patched class or a cache, and seed each generator "
      "inside the loop; skip a site that holds a time";
  if (unrepeated.before_step) {
    fix = "build the model and the optimizer inside the loop, from seeded generators";
  } else if (unrepeated.site.kind == Kind::Input) {
    fix = "make and seed each generator, and each iterator over the data, inside the loop";
  }
  return {concat("the loop does not repeat itself: in two runs of the reference, ",
                 describe(unrepeated.site), " differs ", unrepeated.before_step ? "before" : "in",
                 " step ", unrepeated.step),
          fix, Obstacle::Sort::Comparison};
}

}  // namespace gradaudit
