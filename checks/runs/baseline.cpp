#include "checks/runs/baseline.h"

#include <algorithm>
#include <unordered_set>

#include "checks/compare/pooling.h"
#include "checks/report/coverage.h"
#include "checks/runs/repetition.h"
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

// What the first runs showed to be worth recording.
struct Extras {
  std::set<Site> keep;
  std::set<std::string> writes;

  bool operator==(const Extras&) const = default;
};

// Nothing if the runner cannot make these runs. The bare run is made only if none is given.
std::optional<Baseline> run_all(const Config& config, Loops loops, Runs& runs, const Extras& extras,
                                TracePtr bare = {}) {
  Baseline baseline{.writes = extras.writes};
  // A script cannot ask `run.is_reference`, so its own torch.compile is turned off for it.
  if (loops.is_script && !loops.has_other_reference &&
      capture_of(config.backend.text) != Capture::Nothing) {
    baseline.reference_plan.stage = Stage::None;
  }
  const auto run = [&](Role role, const std::string& purpose) {
    RunPlan plan =
        baseline.plan(role, concat(purpose, extras.keep.empty() ? "" : ", keeping values",
                                   extras.writes.empty() ? "" : ", with unwatched tensors"));
    plan.keep = extras.keep;
    plan.note_layers =
        role != Role::Bare && config.has(Check::Accumulation) && loops.has_other_reference;
    plan.tape_captures = role == Role::Candidate;
    return runs.run(std::move(plan));
  };
  baseline.reference = run(Role::Reference, "reference");
  baseline.probed.trace = run(Role::Candidate, "candidate");
  if (!baseline.reference || !baseline.probed.trace) return std::nullopt;
  if (!bare) bare = run(Role::Bare, "candidate without probes");
  if (bare) {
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
  if (role != Role::Bare) made.writes = writes;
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
  Extras extras;
  std::optional<Baseline> first = run_all(config, loops, runs, extras);
  if (!first) throw std::logic_error("a runner must make the reference and the candidate");
  Baseline baseline = std::move(*first);
  const TracePtr untouched = baseline.reference;  // No candidate had run before it.
  for (int rerun = 0; rerun < kMostReruns; ++rerun) {
    const Extras before = extras;
    extras.keep.merge(undecided_sites(baseline));
    // Probing them takes a dispatch mode, under which nothing is compiled.
    if (!baseline.pairing.whole_batch && baseline.probed.trace->facts.compilation.graphs == 0 &&
        rerun == 0) {
      extras.writes = baseline.probed.trace->tape.unwatched_writes;
    }
    if (extras == before) break;
    std::optional<Baseline> fuller =
        run_all(config, loops, runs, extras, extras.keep.empty() ? baseline.bare.trace : nullptr);
    if (!fuller || fuller->reference->facts.failure) break;
    baseline = std::move(*fuller);
    baseline.unrepeated = find_unrepeated(config, *untouched, *baseline.reference);
  }
  return baseline;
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
