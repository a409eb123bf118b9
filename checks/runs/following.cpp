#include "checks/runs/following.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <ranges>
#include <utility>

#include "checks/compare/steps.h"
#include "checks/runs/anchors.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Ruling = LocalJudgement::Ruling;
using Yardstick = Local::Yardstick;

bool has_run(const TracePtr& trace) {
  return trace && !trace->facts.failure;
}

void note_failure(const Trace& trace, Side& side) {
  if (const auto& failure = trace.facts.failure) side.local_failure = failure->message;
}

std::set<Site> uneven_sites(const Trace& one, const Trace& other) {
  std::set<Site> sites;
  for (const Step& step : other.steps) {
    const Step* same = one.find_step(step.index);
    if (same == nullptr) continue;
    std::map<Site, int> surplus;
    for (const Record& record : step.records) ++surplus[record.site];
    for (const Record& record : same->records) {
      if (const auto found = surplus.find(record.site); found != surplus.end()) --found->second;
    }
    for (const auto& [site, count] : surplus) {
      if (count != 0) sites.insert(site);
    }
  }
  return sites;
}

// Whether all that a run took on trust is what a step has left, and has the candidate's bits.
bool trusted_rightly(const Trace& follower, const Trace& candidate) {
  std::map<std::pair<int, Site>, std::vector<const Record*>> trusted;
  for (const Measurement& measured : follower.measurements) {
    if (!measured.is_trusted) continue;
    if (measured.site.kind != Kind::State && measured.site.kind != Kind::SurvivingGrad)
      return false;
    trusted[{measured.step, measured.site}] = {};
  }
  for (const Trace* trace : {&follower, &candidate}) {
    for (const Step& step : trace->steps) {
      for (const Record& record : step.records) {
        const auto found = trusted.find({step.index, record.site});
        if (found != trusted.end()) found->second.push_back(&record);
      }
    }
  }
  return std::ranges::all_of(trusted | std::views::values, [](const auto& records) {
    return records.size() == 2 && records[0]->dtype == records[1]->dtype &&
           records[0]->fingerprint.hash == records[1]->fingerprint.hash;
  });
}

// Judges one side by one set of anchors.
class Follower {
 public:
  Follower(const Config& config, Runs& runs, const Baseline& baseline, Side& side,
           const Anchoring& anchoring)
      : config_(config), runs_(runs), baseline_(baseline), side_(side), anchoring_(anchoring) {}

  // Doubts from `end` on are left as they are.
  void judge(int end) {
    if (!follow(Yardstick::Eager, anchoring_.last_step)) return;
    if (const auto step = last_in_doubt(end)) {
      for (const int dither : {1, 2}) runs_.expect(plan_of(Yardstick::Dithered, *step, dither));
      if (has_own_rounding()) follow(Yardstick::Own, *step);
    }
    for (int dither = 1; dither <= kDitheredRuns; ++dither) {
      const std::optional<int> step = last_in_doubt(end);
      if (!step || !follow(Yardstick::Dithered, *step, dither)) return;
    }
  }

  // For a fault that is likely to stand: all runs that it then takes.
  void expect_all() const {
    const int step = anchoring_.last_step;
    expect();
    if (has_own_rounding()) runs_.expect(plan_of(Yardstick::Own, step, 0));
    for (const int dither : {1, 2}) runs_.expect(plan_of(Yardstick::Dithered, step, dither));
  }

  void expect() const { runs_.expect(plan_of(Yardstick::Eager, anchoring_.last_step, 0)); }

 private:
  [[nodiscard]] bool has_own_rounding() const {
    const Facts& facts = side_.trace->facts;
    if (facts.replays.empty()) return !baseline_.pairing.compiles_same_loop || facts.asked_role;
    // Only what run.capture has made a graph of can also run without one.
    return facts.captures && baseline_.loops.may_differ(facts);
  }

  // Nothing after a wrong tensor's step will be asked for, unless the config allows that fault.
  [[nodiscard]] std::optional<int> last_in_doubt(int end) const {
    const std::vector<const LocalJudgement*> wrong = side_.local.ruled(Ruling::Wrong);
    if (!wrong.empty() && config_.allow.empty()) end = std::min(end, wrong[0]->measured.step + 1);
    std::optional<int> step;
    for (const LocalJudgement* doubt : side_.local.ruled(Ruling::Doubtful)) {
      const Measurement& measured = doubt->measured;
      if (measured.step < end && anchoring_.has(measured.site)) step = measured.step;
    }
    return step;
  }

  [[nodiscard]] RunPlan plan_of(Yardstick yardstick, int last_step, int dither) const {
    const bool is_own = yardstick == Yardstick::Own;
    std::string purpose = is_own ? "the candidate's own rounding" : "eager";
    if (dither > 0) purpose = concat("dithered run ", dither);
    if (yardstick == Yardstick::Eager && !side_.trusts_updates) purpose += " with its updates";
    RunPlan plan = baseline_.plan(
        is_own ? Role::Candidate : Role::Reference,
        concat(purpose, ", from the anchors", side_.role == Role::Bare ? " without probes" : ""));
    plan.last_step = last_step;
    plan.stage = Stage::None;
    plan.following = Following{
        anchoring_.set, dither,
        uneven_sites(is_own ? *baseline_.probed.trace : *baseline_.reference, *side_.trace),
        yardstick == Yardstick::Eager && side_.trusts_updates};
    return plan;
  }

  bool follow(Yardstick yardstick, int last_step, int dither = 0) {
    TracePtr trace = runs_.run(plan_of(yardstick, last_step, dither));
    if (trace && !trusted_rightly(*trace, *side_.trace)) {
      side_.trusts_updates = false;
      trace = runs_.run(plan_of(yardstick, last_step, dither));
    }
    if (!trace) return false;
    note_failure(*trace, side_);
    side_.local.add(*side_.trace, trace->measurements, yardstick,
                    baseline_.pairing.narrower_eps > 0);
    return !trace->measurements.empty();
  }

  const Config& config_;
  Runs& runs_;
  const Baseline& baseline_;
  Side& side_;
  const Anchoring& anchoring_;
};

int first_wrong_step(const Side& side) {
  const std::vector<const LocalJudgement*> wrong = side.local.ruled(Ruling::Wrong);
  return wrong.empty() ? std::numeric_limits<int>::max() : wrong[0]->measured.step;
}

// Returns whether the baseline has input gradients and a first set of anchors now.
bool run_with_anchors(Runs& runs, Baseline& baseline) {
  const bool had_input_grads = std::exchange(baseline.has_input_grads, true);
  TracePtr reference =
      runs.run(baseline.full_plan(Role::Reference, "reference, with input gradients"));
  const std::vector<Anchoring> windows = has_run(reference)
                                             ? plan_windows(*reference, baseline.loops.anchor_bytes)
                                             : std::vector<Anchoring>();
  const auto keeping = [&](Role role, const char* purpose) {
    return with_anchors(baseline.full_plan(role, purpose), role, windows[0]);
  };
  const RunPlan plan =
      windows.empty() ? RunPlan() : keeping(Role::Candidate, "candidate, with anchors");
  constexpr const char* kBare = "candidate without probes, with anchors";
  if (baseline.has_bare && !windows.empty()) runs.expect(keeping(Role::Bare, kBare));
  TracePtr probed = windows.empty() ? nullptr : runs.run(plan);
  if (!has_run(probed)) {
    if (const TracePtr& last = probed ? probed : reference) note_failure(*last, baseline.probed);
    baseline.has_input_grads = had_input_grads;
    return false;
  }
  baseline.replaced.push_back(std::exchange(baseline.reference, std::move(reference)));
  baseline.replaced.push_back(std::exchange(baseline.probed.trace, std::move(probed)));
  baseline.probed.kept = plan.anchoring;
  baseline.noise = {};
  if (!baseline.has_bare) return true;
  const RunPlan unprobed = keeping(Role::Bare, kBare);
  if (TracePtr bare = runs.run(unprobed); has_run(bare)) {
    baseline.replaced.push_back(std::exchange(baseline.bare.trace, std::move(bare)));
    baseline.bare.kept = unprobed.anchoring;
  }
  return true;
}

// Then all that anchors have room for is equal bit for bit.
bool differs_too_late(const Baseline& baseline) {
  const std::vector<Anchoring> windows =
      plan_windows(*baseline.reference, baseline.loops.anchor_bytes);
  const auto is_alike = [&](const Outcome& outcome) {
    return outcome.bitwise || outcome.step > windows[0].last_step;
  };
  return !windows.empty() && std::ranges::all_of(baseline.probed.comparison.outcomes, is_alike) &&
         std::ranges::all_of(baseline.bare.comparison.outcomes, is_alike);
}

// The reference and the candidate of a first look, in that order.
std::optional<std::array<RunPlan, 2>> plans_of_first_look(const Config& config,
                                                          const Baseline& baseline) {
  constexpr double kLeastError = 1e-3;
  const std::optional<Root> root = first_root(baseline);
  if (!root || root->side != &baseline.probed || !config.allow.empty() || baseline.probed.kept ||
      baseline.loops.anchor_bytes == 0 || baseline.pairing.whole_batch ||
      baseline.unprobed_facts().failure) {
    return std::nullopt;
  }
  const Outcome& fault = *root->outcome;
  if (fault.before_step || fault.mismatch != Mismatch::Values) return std::nullopt;
  const Step& step = *baseline.reference->find_step(fault.step);
  const double eps = std::max(coarsest_eps(step), baseline.pairing.narrower_eps);
  if (fault.error <= std::max(kLeastError, 4 * eps) || !root->is_first_difference()) {
    return std::nullopt;
  }
  std::array plans{
      baseline.full_plan(Role::Reference, "reference, with input gradients"),
      with_anchors(baseline.full_plan(Role::Candidate, "candidate, with anchors at the fault"),
                   Role::Candidate, window_before(step, *fault.reference))};
  for (RunPlan& plan : plans) plan.probe_input_grads = true;
  return plans;
}

// Then a module outside a window computes with the candidate's state too.
bool starts_alike(const Side& side) {
  return std::ranges::all_of(side.comparison.outcomes, [](const Outcome& outcome) {
    return !outcome.before_step || outcome.bitwise;
  });
}

void judge_side(const Config& config, Runs& runs, const Baseline& baseline, Side& side, int end) {
  if (!side.kept) return;
  if (!side.kept->sites) {
    Follower(config, runs, baseline, side, *side.kept).judge(end);
    return;
  }
  if (!starts_alike(side)) return;
  const bool is_bare = side.role == Role::Bare;
  const std::vector<Anchoring> windows =
      plan_windows(is_bare ? *side.trace : *baseline.reference, baseline.loops.anchor_bytes);
  Anchoring kept = *side.kept;
  for (std::size_t number = 0; number < windows.size(); ++number) {
    Anchoring window = windows[number];
    window.last_step = kept.last_step;
    RunPlan plan = with_anchors(
        baseline.plan(side.role, concat("candidate, anchors ", number + 1, " of ", windows.size())),
        side.role, std::move(window));
    plan.last_step = kept.last_step;
    if (!plan.anchoring || (plan.anchoring->set != kept.set && !has_run(runs.run(plan)))) return;
    side.kept = kept = *plan.anchoring;
    Follower(config, runs, baseline, side, kept).judge(end);
  }
}

}  // namespace

bool expect_first_look(const Config& config, Runs& runs, const Baseline& baseline) {
  const auto plans = plans_of_first_look(config, baseline);
  if (!plans) return false;
  for (const RunPlan& plan : *plans) runs.expect(plan);
  // Their plans are guessed from the runs so far, so that they can load the script meanwhile.
  Baseline guess = baseline;
  guess.has_input_grads = true;
  if (const std::optional<Anchoring>& anchoring = plans->back().anchoring)
    Follower(config, runs, guess, guess.probed, *anchoring).expect_all();
  return true;
}

bool stands_at_first_look(const Config& config, Runs& runs, Baseline& baseline) {
  const auto plans = plans_of_first_look(config, baseline);
  if (!plans) return false;
  const auto& [of_reference, of_candidate] = *plans;
  Baseline look = baseline;
  look.has_input_grads = true;
  look.noise = {};
  look.reference = runs.run(of_reference);
  if (!has_run(look.reference)) return false;
  look.probed = {.trace = runs.run(of_candidate), .kept = of_candidate.anchoring};
  if (!has_run(look.probed.trace) || !look.probed.kept) return false;
  Follower follower(config, runs, look, look.probed, *look.probed.kept);
  follower.expect_all();
  follower.judge(std::numeric_limits<int>::max());
  look.compare(config);
  const std::optional<Root> root = first_root(look);
  if (!root || !root->outcome->is_local) return false;
  look.replaced.insert(look.replaced.end(), {baseline.reference, baseline.probed.trace});
  baseline = std::move(look);
  baseline.compare(config);
  return true;
}

bool keep_anchors(const Config& config, Runs& runs, Baseline& baseline) {
  if (baseline.loops.anchor_bytes == 0 || baseline.pairing.whole_batch) return false;
  if (baseline.probed.kept) return true;
  if (baseline.unprobed_facts().failure || differs_too_late(baseline) ||
      !run_with_anchors(runs, baseline)) {
    return false;
  }
  baseline.compare(config);
  return true;
}

void judge_locally(const Config& config, Runs& runs, Baseline& baseline) {
  if (Side& bare = baseline.bare; bare.kept && !bare.kept->sites)
    Follower(config, runs, baseline, bare, *bare.kept).expect();
  judge_side(config, runs, baseline, baseline.probed, std::numeric_limits<int>::max());
  judge_side(config, runs, baseline, baseline.bare, first_wrong_step(baseline.probed));
  baseline.compare(config);
}

Side judge_variant(const Config& config, Runs& runs, const Baseline& baseline, const Root& root,
                   RunPlan plan) {
  const Outcome& fault = *root.outcome;
  Side side{.role = root.side->role, .trusts_updates = root.side->trusts_updates};
  plan.last_step = fault.step;
  if (fault.local != nullptr) {
    const Trace& sized = side.role == Role::Bare ? *root.side->trace : *baseline.reference;
    for (Anchoring window : plan_windows(sized, baseline.loops.anchor_bytes)) {
      window.last_step = fault.step;
      if (window.has(fault.site()))
        plan = with_anchors(std::move(plan), side.role, std::move(window));
    }
  }
  side.kept = plan.anchoring;
  side.trace = runs.run(std::move(plan));
  if (!side.trace) return side;
  if (side.kept) Follower(config, runs, baseline, side, *side.kept).judge(0);
  side.comparison = baseline.compare_as(config, side);
  return side;
}

}  // namespace gradaudit
