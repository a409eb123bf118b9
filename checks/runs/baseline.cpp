#include "checks/runs/baseline.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "checks/compare/pooling.h"
#include "checks/report/coverage.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Beside a parity check, the reference may as well be an eager twin that splits each batch alike.
bool is_whole_batch(const Config& config, Loops loops, const Trace& reference,
                    const Trace& candidate) {
  if (!config.has(Check::Accumulation) || !loops.has_other_reference) return false;
  return !config.has(Check::Parity) || std::ranges::any_of(candidate.steps, [&](const Step& step) {
    const Step* whole = reference.find_step(step.index);
    return whole != nullptr && is_split(*whole, step);
  });
}

// Nothing if the runner cannot make these runs.
std::optional<Baseline> run_all(const Config& config, Loops loops, Runs& runs,
                                const std::set<Site>& keep) {
  Baseline baseline;
  // A script cannot ask `run.is_reference`, so its own torch.compile is turned off for it.
  if (loops.is_script && !loops.has_other_reference &&
      capture_of(config.backend.text) != Capture::Nothing) {
    baseline.reference_plan.stage = Stage::None;
  }
  const auto run = [&](Role role, const std::string& purpose) {
    RunPlan plan = baseline.plan(role, purpose + (keep.empty() ? "" : ", keeping values"));
    plan.keep = keep;
    plan.note_layers =
        role != Role::Bare && config.has(Check::Accumulation) && loops.has_other_reference;
    plan.tape_captures = role == Role::Candidate;
    return runs.run(std::move(plan));
  };
  baseline.reference = run(Role::Reference, "reference");
  baseline.probed.trace = run(Role::Candidate, "candidate");
  if (!baseline.reference || !baseline.probed.trace) return std::nullopt;
  if (TracePtr bare = run(Role::Bare, "candidate without probes")) {
    baseline.bare.trace = std::move(bare);
    baseline.has_bare = true;
  }
  const Trace& candidate = *baseline.probed.trace;
  baseline.pairing = {.whole_batch = is_whole_batch(config, loops, *baseline.reference, candidate),
                      .compiles_same_loop = !loops.has_other_reference &&
                                            candidate.facts.capture() == Capture::Compiled};
  baseline.compare(config);
  return baseline;
}

// Then no rounding has built up before the first compared step, and no noise should.
bool starts_alike(const Baseline& baseline) {
  const auto is_alike = [](const Outcome& outcome) {
    return !outcome.before_step || outcome.bitwise;
  };
  const std::vector<Outcome>& probed = baseline.probed.comparison.outcomes;
  return !probed.empty() && probed[0].before_step && std::ranges::all_of(probed, is_alike) &&
         std::ranges::all_of(baseline.bare.comparison.outcomes, is_alike);
}

// Sites that fingerprints could not judge.
std::set<Site> undecided_sites(const Baseline& baseline) {
  std::set<Site> sites;
  for (const Side* side : {&baseline.probed, &baseline.bare}) {
    for (const Outcome& outcome : side->comparison.outcomes) {
      if (outcome.needs_values) sites.insert(outcome.site());
    }
  }
  return sites;
}

}  // namespace

RunPlan Baseline::plan(Role role, std::string purpose) const {
  RunPlan made = role == Role::Reference ? reference_plan : RunPlan{.role = role};
  made.purpose = std::move(purpose);
  return made;
}

Comparison Baseline::compare_as(const Config& config, Role role, const Trace& trace) const {
  return role == Role::Bare
             ? compare_bare(config, *reference, trace, probed.comparison, noise, pairing)
             : gradaudit::compare(config, *reference, trace, noise, pairing);
}

void Baseline::compare(const Config& config) {
  for (Side* side : {&probed, &bare})
    side->comparison = compare_as(config, side->role, *side->trace);
}

std::uint64_t Baseline::lost() const {
  return std::max({reference->lost, probed.trace->lost, bare.trace->lost});
}

double Baseline::sensitivity() const {
  return std::max(measure_sensitivity(probed.comparison), path_sensitivity.value_or(0));
}

Baseline run_baseline(const Config& config, Loops loops, Runs& runs) {
  // Values are costly, so they are kept only where fingerprints left doubt. A loop that is not
  // repeatable may raise new doubts in the rerun.
  constexpr int kMostReruns = 2;
  std::set<Site> keep;
  std::optional<Baseline> first = run_all(config, loops, runs, keep);
  if (!first) throw std::logic_error("a runner must make the reference and the candidate");
  Baseline baseline = std::move(*first);
  for (int rerun = 0; rerun < kMostReruns; ++rerun) {
    const std::size_t kept = keep.size();
    keep.merge(undecided_sites(baseline));
    if (keep.size() == kept) break;
    std::optional<Baseline> with_values = run_all(config, loops, runs, keep);
    if (!with_values) break;
    baseline = std::move(*with_values);
  }
  return baseline;
}

bool may_be_rounding(const Config& config, const Baseline& baseline) {
  const std::optional<Root> root = first_root(baseline);
  if (!root) return false;
  const Mismatch mismatch = root->outcome->mismatch;
  if (mismatch == Mismatch::DType || mismatch == Mismatch::Device ||
      mismatch == Mismatch::RequiresGrad)
    return false;
  const std::optional<Tolerance> tolerance = select(config, root->outcome->site());
  return tolerance && tolerance->mode == Tolerance::Mode::Auto;
}

void allow_for_rounding(const Config& config, Runs& runs, Baseline& baseline) {
  const int first_noisy_step = starts_alike(baseline) ? config.first_step : 0;
  std::vector<int> reaches;  // The last step of each pair so far.
  for (auto root = first_root(baseline); root && may_be_rounding(config, baseline);
       root = first_root(baseline)) {
    // The first pair sets every step's limits. Later ones need only pass the fault, unless
    // shorter ones have just moved it on.
    const int needed = root->outcome->step + 1;
    const auto covering = std::ranges::count_if(reaches, [=](int last) { return last >= needed; });
    if (covering >= kNoisePairs) return;
    const bool whole = reaches.empty() || covering < std::ssize(reaches);
    const int first = 2 * static_cast<int>(reaches.size());
    for (const int number : {first, first + 1}) {
      RunPlan plan = baseline.plan(Role::Reference, concat("noise run ", number + 1));
      plan.last_step = whole ? std::nullopt : std::optional(needed);
      plan.jitter = Jitter{number, config.seed, first_noisy_step};
      plan.stage = Stage::None;
      const TracePtr jittered = runs.run(std::move(plan));
      if (!jittered) {
        if (number > first) baseline.compare(config);
        return;
      }
      if (jittered->facts.failure) baseline.noise_failure = jittered->facts.failure->message;
      baseline.noise.add(*baseline.reference, *jittered);
    }
    reaches.push_back(whole ? std::numeric_limits<int>::max() : needed);
    baseline.compare(config);
  }
}

std::optional<Root> first_root(const Baseline& baseline) {
  const Outcome* probed = baseline.probed.comparison.first_fault();
  const Outcome* bare = baseline.bare.comparison.first_fault();
  if (bare != nullptr && (probed == nullptr || bare->step < probed->step)) {
    return Root{&baseline.bare, bare};
  }
  return probed != nullptr ? std::optional(Root{&baseline.probed, probed}) : std::nullopt;
}

std::optional<Root> root_after(const Side& side, int step) {
  std::unordered_set<Site, SiteHash> reached;
  std::unordered_set<Site, SiteHash> spared;
  for (const Outcome& outcome : side.comparison.outcomes) {
    if (outcome.step <= step + 1) {
      if (!outcome.bitwise) reached.insert(outcome.site());
      // Integers and zeros can stay equal by chance.
      const Record& record = outcome.either();
      const bool telling = is_floating(record.dtype) && !record.fingerprint.is_zero();
      if (outcome.step > step && telling) spared.insert(outcome.site());
    } else if (outcome.faulty() && spared.contains(outcome.site()) &&
               !reached.contains(outcome.site())) {
      return Root{&side, &outcome};
    }
  }
  return std::nullopt;
}

}  // namespace gradaudit
