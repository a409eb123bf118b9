#include "checks/runs/following.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "checks/runs/anchors.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using Ruling = LocalJudgement::Ruling;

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

// Judges one side by one set of anchors.
class Follower {
 public:
  Follower(const Config& config, Runs& runs, const Baseline& baseline, Side& side,
           const Anchoring& anchoring)
      : config_(config), runs_(runs), baseline_(baseline), side_(side), anchoring_(anchoring) {}

  // Doubts from `end` on are left as they are.
  void judge(int end) {
    if (!follow(Local::Yardstick::Eager, anchoring_.last_step, "eager")) return;
    const Facts& facts = side_.trace->facts;
    const bool is_other_code = !baseline_.pairing.compiles_same_loop || facts.asked_role;
    if (const auto step = last_in_doubt(end); step && is_other_code && facts.replays.empty()) {
      follow(Local::Yardstick::Own, *step, "the candidate's own rounding");
    }
    for (dither_ = 1; dither_ <= kDitheredRuns; ++dither_) {
      const std::optional<int> step = last_in_doubt(end);
      if (!step || !follow(Local::Yardstick::Dithered, *step, concat("dithered run ", dither_)))
        return;
    }
  }

 private:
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

  bool follow(Local::Yardstick yardstick, int last_step, const std::string& purpose) {
    const bool is_own = yardstick == Local::Yardstick::Own;
    RunPlan plan = baseline_.plan(
        is_own ? Role::Candidate : Role::Reference,
        concat(purpose, ", from the anchors", side_.role == Role::Bare ? " without probes" : ""));
    plan.last_step = last_step;
    plan.stage = Stage::None;
    plan.following = Following{
        anchoring_.set, dither_,
        uneven_sites(is_own ? *baseline_.probed.trace : *baseline_.reference, *side_.trace)};
    const TracePtr trace = runs_.run(std::move(plan));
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
  int dither_ = 0;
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
  const RunPlan unprobed = keeping(Role::Bare, "candidate without probes, with anchors");
  if (TracePtr bare = runs.run(unprobed); has_run(bare)) {
    baseline.replaced.push_back(std::exchange(baseline.bare.trace, std::move(bare)));
    baseline.bare.kept = unprobed.anchoring;
  }
  return true;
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

void judge_locally(const Config& config, Runs& runs, Baseline& baseline) {
  if (baseline.loops.anchor_bytes == 0 || baseline.pairing.whole_batch) return;
  if (!baseline.probed.kept) {
    if (baseline.unprobed_facts().failure || !run_with_anchors(runs, baseline)) return;
    baseline.compare(config);
  }
  judge_side(config, runs, baseline, baseline.probed, std::numeric_limits<int>::max());
  judge_side(config, runs, baseline, baseline.bare, first_wrong_step(baseline.probed));
  baseline.compare(config);
}

Side judge_variant(const Config& config, Runs& runs, const Baseline& baseline, const Root& root,
                   RunPlan plan) {
  const Outcome& fault = *root.outcome;
  Side side{.role = root.side->role};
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
