#include "checks/runs/rounding.h"

#include <algorithm>
#include <limits>
#include <span>

#include "checks/compare/steps.h"
#include "checks/runs/following.h"
#include "checks/runs/repetition.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Then no rounding has built up before the first compared step, and no noise should.
bool starts_alike(const Baseline& baseline) {
  const auto is_alike = [](const Outcome& outcome) {
    return !outcome.before_step || outcome.bitwise;
  };
  const std::vector<Outcome>& probed = baseline.probed.comparison.outcomes;
  return !probed.empty() && probed[0].before_step && std::ranges::all_of(probed, is_alike) &&
         std::ranges::all_of(baseline.bare.comparison.outcomes, is_alike);
}

// By more than any type rounds, and before any step has run.
bool starts_apart(const Config& config, const Baseline& baseline) {
  const Outcome* fault = baseline.probed.comparison.first_fault();
  return config.first_step == 0 && fault != nullptr && fault->before_step &&
         (fault->mismatch != Mismatch::Values || fault->error > info(DType::BFloat16).eps);
}

// One addition of equal terms has no other way to round by that much.
bool is_other_sum(const Root& root) {
  constexpr double kLeastError = 0.1;
  const Outcome& fault = *root.outcome;
  const std::span before(root.side->comparison.outcomes.data(), &fault);
  return fault.site().kind == Kind::AccumulatedGrad && fault.mismatch == Mismatch::Values &&
         fault.error > kLeastError && !before.empty() &&
         before.back().site() == Site{fault.site().name, Kind::ParamGrad} &&
         root.is_first_difference();
}

class Rounding {
 public:
  Rounding(const Config& config, Runs& runs, Baseline& baseline, bool has_checked_data, bool drifts)
      : config_(config),
        runs_(runs),
        baseline_(baseline),
        has_checked_data_(has_checked_data),
        first_noisy_step_(starts_alike(baseline) ? config.first_step : 0),
        drifts_(drifts) {}

  void measure() {
    std::vector<int> reaches;  // The last step of each pair so far.
    while (const std::optional<int> step = step_in_doubt()) {
      // The first pair sets every step's limits. Later ones need only pass the fault, unless
      // shorter ones have just moved it on.
      const int needed = *step + 1;
      const auto covering =
          std::ranges::count_if(reaches, [=](int last) { return last >= needed; });
      if (covering >= kNoisePairs) break;
      const bool whole = reaches.empty() || covering < std::ssize(reaches);
      const int first = 2 * static_cast<int>(reaches.size());
      const std::optional<int> last_step = whole ? std::nullopt : std::optional(needed);
      // Where one pair was not enough, all will likely be needed.
      const int ahead = reaches.empty() ? 2 : 2 * (kNoisePairs - static_cast<int>(covering));
      for (int more = 1; more < ahead; ++more) runs_.expect(plan_of(first + more, last_step));
      if (!add_run(first, last_step)) break;
      if (reaches.empty()) {  // A mirrored run would only widen the limits.
        compare_again();
        if (!step_in_doubt()) break;
      }
      const bool has_pair = add_run(first + 1, last_step);
      reaches.push_back(last_step.value_or(std::numeric_limits<int>::max()));
      compare_again();
      if (!has_pair) break;
    }
    if (!baseline_.unrepeated) baseline_.unrepeated = drift_;
  }

  void expect_first_pair() const {
    for (const int number : {0, 1}) runs_.expect(plan_of(number, std::nullopt));
  }

 private:
  [[nodiscard]] std::optional<int> step_in_doubt() const {
    std::optional<int> step;
    if (const auto root = first_root(baseline_); root && may_be_rounding(config_, baseline_)) {
      step = root->outcome->step;
    }
    if (drift_) step = std::min(drift_->step, step.value_or(drift_->step));
    return baseline_.unrepeated ? std::nullopt : step;
  }

  [[nodiscard]] RunPlan plan_of(int number, std::optional<int> last_step) const {
    RunPlan plan = baseline_.plan(Role::Reference, concat("noise run ", number + 1));
    plan.last_step = last_step;
    plan.jitter = Jitter{number, config_.seed, first_noisy_step_, baseline_.pairing.narrower_eps};
    plan.stage = Stage::None;
    return plan;
  }

  bool add_run(int number, std::optional<int> last_step) {
    const TracePtr jittered = runs_.run(plan_of(number, last_step));
    if (!jittered) {
      if (number == 0) baseline_.noise_failure = "the reference has no noise runs";
      return false;
    }
    if (!baseline_.rerun && !baseline_.unrepeated) {
      baseline_.unrepeated = find_unrepeated_start(config_, *baseline_.reference, *jittered);
    }
    if (baseline_.rerun && !has_checked_data_ &&
        has_other_data(config_, *baseline_.reference, *jittered)) {
      has_checked_data_ = true;
      rerun_reference(config_, runs_, baseline_, true);
    }
    if (const auto& failure = jittered->facts.failure) {
      baseline_.noise_failure = "in a noise run, " + failure->message;
    }
    if (!baseline_.noise.add(*baseline_.reference, *jittered)) {
      baseline_.noise_failure = "in a noise run, the scaler skipped other updates";
    }
    if (drifts_) around_rerun_.add(*baseline_.rerun, *jittered);
    return true;
  }

  void compare_again() {
    baseline_.compare(config_);
    if (!drifts_) return;
    const Comparison runs = compare(config_, *baseline_.rerun, *baseline_.reference, around_rerun_);
    const Outcome* fault = runs.first_fault();
    drift_.reset();
    if (fault != nullptr) drift_ = {fault->step, fault->before_step, fault->site()};
  }

  const Config& config_;
  Runs& runs_;
  Baseline& baseline_;
  bool has_checked_data_;
  const int first_noisy_step_;
  // If the rerun has other bits than the reference, the noise runs have them too: the candidate may
  // have left a patch behind. Only their distance from the rerun is then rounding alone, and the
  // reference must lie within it.
  const bool drifts_;
  Noise around_rerun_;
  std::optional<Unrepeated> drift_;
};

}  // namespace

bool may_be_rounding(const Config& config, const Baseline& baseline) {
  const std::optional<Root> root = first_root(baseline);
  if (!root) return false;
  const Outcome& fault = *root->outcome;
  // Another attention kernel takes its mask in another type, which is no fault if the outputs
  // agree.
  const bool may_be_mask = fault.site().kind == Kind::Input && !fault.either().requires_grad;
  if (fault.is_local || (fault.mismatch == Mismatch::DType && !may_be_mask) ||
      fault.mismatch == Mismatch::Device || fault.mismatch == Mismatch::RequiresGrad) {
    return false;
  }
  if (is_other_sum(*root)) return false;
  // Nothing has rounded otherwise that could have changed the data.
  if (is_other_data(fault, *baseline.reference) &&
      root->side->trace->facts.compilation.graphs == 0 && root->is_first_difference()) {
    return false;
  }
  const std::optional<Tolerance> tolerance = select(config, fault.site());
  return tolerance && tolerance->mode == Tolerance::Mode::Auto;
}

void allow_for_rounding(const Config& config, Runs& runs, Baseline& baseline) {
  const std::optional<Root> root = first_root(baseline);
  const bool for_data = root && may_be_data(*root, baseline);
  rerun_reference(config, runs, baseline, for_data);
  // Runs that follow anchors would inherit what the candidate has left behind, so that comes first.
  if (baseline.rerun && !are_identical(*baseline.rerun, *baseline.reference) &&
      !compare(config, *baseline.rerun, *baseline.reference).bitwise()) {
    if (!baseline.unrepeated) baseline.unrepeated = find_lasting_change(config, runs, baseline);
    const bool may_be_noise = may_be_rounding(config, baseline);
    Rounding(config, runs, baseline, for_data, true).measure();
    if (!may_be_noise || baseline.loops.anchor_bytes == 0) return;
  } else if (!may_be_rounding(config, baseline)) {
    return;
  }
  if (baseline.unrepeated || stands_at_first_look(config, runs, baseline)) return;
  if (!starts_apart(config, baseline) && keep_anchors(config, runs, baseline)) {
    const std::optional<Anchoring>& kept = baseline.probed.kept;
    if (kept && kept->last_step < baseline.reference->steps.back().index)
      Rounding(config, runs, baseline, for_data, false).expect_first_pair();
    judge_locally(config, runs, baseline);
  }
  Rounding(config, runs, baseline, for_data, false).measure();
}

}  // namespace gradaudit
