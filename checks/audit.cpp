#include "checks/audit.h"

#include <algorithm>

#include "checks/checks.h"
#include "checks/gradients/mutations.h"
#include "checks/report/verdict.h"
#include "checks/runs/capture_path.h"
#include "checks/runs/following.h"
#include "checks/runs/inquiry.h"
#include "checks/runs/repetition.h"
#include "checks/runs/rounding.h"
#include "src/text.h"

namespace gradaudit {
namespace {

void check_patterns(const Config& config, const Trace& reference, const Trace& candidate,
                    const TracePtr& inquiry) {
  if (reference.is_cut_off || candidate.is_cut_off) return;
  std::set<std::string> names = reference.facts.names;
  names.insert(candidate.facts.names.begin(), candidate.facts.names.end());
  if (inquiry) {
    for (const TriedFunction& function : inquiry->answers.functions) names.insert(function.name);
  }
  // Otherwise a better account exists: that nothing was watched, or why the run stopped.
  if (reference.facts.watched && !candidate.facts.failure) require_matches(config, names);
}

// A loop that captures or compiles by itself does not use the config's backend.
std::string what_ran(const Facts& facts) {
  const bool compiled = facts.compilation.graphs > 0;
  if (facts.captures && facts.capture() != Capture::Nothing) return facts.backend;
  if (compiled) return facts.capture() == Capture::Compiled ? facts.backend : "compile";
  return facts.replays.empty() ? "eager" : "cuda_graph";
}

Survey survey(const Config& config, const Baseline& baseline) {
  const Trace& candidate = *baseline.probed.trace;
  const Comparison& probed = baseline.probed.comparison;
  const auto is_measured = [&](const Outcome& outcome) {
    return outcome.limit > 0 &&
           select(config, outcome.site()).value_or(Tolerance()).mode == Tolerance::Mode::Auto;
  };
  Survey made{.check = join(names_of(config.checks), ", "),
              .backend = what_ran(candidate.facts),
              .device = candidate.facts.device,
              .has_reference = !stands_alone(config),
              .bitwise = !stands_alone(config) && !baseline.path_sensitivity &&
                         baseline.loops.least_error == 0 && !probed.outcomes.empty() &&
                         probed.bitwise() && baseline.bare.comparison.bitwise(),
              .sensitivity = baseline.sensitivity(),
              .has_measured_limits =
                  config.tolerance.mode == Tolerance::Mode::Auto &&
                  (baseline.path_sensitivity || std::ranges::any_of(probed.outcomes, is_measured)),
              .coverage = measure_coverage(*baseline.reference, candidate, probed),
              .grid = make_grid(probed, baseline.bare.comparison)};
  made.coverage.joins_ranks = baseline.loops.joins_ranks;
  made.coverage.compilation = baseline.unprobed_facts().compilation;
  made.coverage.weakest = weakest_sites(probed, made.sensitivity);
  if (baseline.has_bare) {
    made.coverage.bare_sensitivity = std::max(measure_sensitivity(baseline.bare.comparison),
                                              baseline.path_sensitivity.value_or(0));
  }
  const std::string parity = "eager vs " + made.backend;
  std::vector<std::string_view> titles = names_of(config.checks);
  if (config.has(Check::Parity)) titles[0] = parity;
  made.title = join(titles, ", ");
  return made;
}

}  // namespace

const Baseline& Audit::baseline() {
  if (!baseline_) {
    expect_inquiries(config, runs);
    const TracePtr alone = stands_alone(config) ? inquiry() : nullptr;
    baseline_ = std::make_unique<Baseline>(alone ? lone_baseline(config, loops, runs, alone)
                                                 : run_baseline(config, loops, runs));
    const bool may_name_functions = config.has(Check::Gradients) && !config.allow.empty();
    check_patterns(config, *baseline_->reference, *baseline_->probed.trace,
                   may_name_functions ? uncompiled_inquiry() : nullptr);
    follow_capture_path(config, runs, *baseline_, casebook);
    // The first check may ask for some of these runs, and parity then for the others.
    const std::optional<Root> root = first_root(*baseline_);
    if (root && !baseline_->other_data && !may_be_rounding(config, *baseline_)) {
      runs.expect(rerun_plan(*baseline_));
      Explainer(runs, *baseline_).expect(*root);
    }
  }
  return *baseline_;
}

TracePtr Audit::inquiry() {
  if (!inquiry_) inquiry_ = runs.run(inquiry_plan());
  return *inquiry_;
}

TracePtr Audit::uncompiled_inquiry() {
  if (!inquiry() || inquiry()->facts.compilation.graphs == 0) return inquiry();
  if (!uncompiled_inquiry_) uncompiled_inquiry_ = runs.run(inquiry_plan(Stage::None));
  return *uncompiled_inquiry_;
}

Explainer& Audit::explainer() {
  if (!explainer_) explainer_ = std::make_unique<Explainer>(runs, baseline());
  return *explainer_;
}

std::optional<Root> Audit::first_difference() {
  if (std::exchange(knows_rounding_, true)) return first_difference_;
  const std::optional<Root> root = first_root(baseline());
  // Tapes of runs that were each fed other data would show any fault by chance.
  if (root && (may_be_data(*root, *baseline_) || !explainer().is_certain(*root))) {
    if (const auto plan = plan_for_mutations(config, *baseline_, *root)) runs.expect(*plan);
    if (may_be_rounding(config, *baseline_) && expect_first_look(config, runs, *baseline_))
      explainer().expect(*root, true);
    allow_for_rounding(config, runs, *baseline_);
  }
  return first_difference_ = first_root(*baseline_);
}

bool Audit::accept_by(const std::map<Site, double>& limits) {
  constexpr double kShareOfLimit = 0.25;  // Then it passes whatever way it points.
  baseline();
  Comparison judged = baseline_->probed.comparison;
  for (Outcome& outcome : judged.outcomes) {
    const auto limit = limits.find(outcome.site());
    if (limit == limits.end()) continue;
    outcome.limit = limit->second;
    if (outcome.mismatch == Mismatch::Values && outcome.error <= kShareOfLimit * outcome.limit)
      outcome.mismatch = Mismatch::None;
  }
  if (judged.first_fault() != nullptr) return false;
  baseline_->probed.comparison = std::move(judged);
  return true;
}

void Audit::file(Finding finding) {
  finding.rank = baseline().probed.trace->facts.rank;
  casebook.findings.push_back(std::move(finding));
}

void run_checks(Audit& audit) {
  for (const ListedCheck& check : kChecks) {
    const auto is_picked = [&audit](std::optional<Check> word) {
      return word && audit.config.has(*word);
    };
    if (!check.only_for[0] || std::ranges::any_of(check.only_for, is_picked)) check.run(audit);
  }
}

Report conclude(Audit& audit) {
  Survey made = survey(audit.config, audit.baseline());
  return decide(audit.config, std::move(audit.casebook), std::move(made));
}

Report audit(const Config& config, Runner runner, Loops loops, Herald herald) {
  Audit open(config, std::move(runner), loops, std::move(herald));
  run_checks(open);
  return conclude(open);
}

}  // namespace gradaudit
