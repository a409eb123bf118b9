#include "checks/runs/baseline.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <unordered_set>
#include <utility>

#include "checks/compare/pooling.h"
#include "checks/compare/steps.h"
#include "checks/report/coverage.h"
#include "checks/runs/anchors.h"
#include "checks/runs/other_data.h"
#include "checks/runs/repetition.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Beside a parity check, the reference may as well be an eager twin that splits each batch alike.
// So may that of a loop which asks for its role.
bool is_whole_batch(const Config& config, Loops loops, const Trace& reference,
                    const Trace& candidate) {
  if (!config.has(Check::Accumulation)) return false;
  if (!loops.may_differ(reference.facts)) return false;
  if (loops.has_other_reference && !config.has(Check::Parity)) return true;
  return std::ranges::any_of(candidate.steps, [&](const Step& step) {
    const Step* whole = reference.find_step(step.index);
    return whole != nullptr && is_split(*whole, step);
  });
}

double narrower_eps(const Trace& reference, const Trace& candidate) {
  if (candidate.facts.capture() != Capture::Nothing || candidate.facts.compilation.graphs > 0 ||
      reference.steps.empty() || candidate.steps.empty()) {
    return 0;
  }
  const double eps = coarsest_eps(candidate.steps[0]);
  return eps > coarsest_eps(reference.steps[0]) ? eps : 0;
}

// Then the first runs keep anchors, which spares compiling twice.
bool expects_rounding(const Config& config, Loops loops) {
  nlohmann::json backend;
  if (config.compile) backend = nlohmann::json::parse(config.compile->text)["backend"];
  const bool is_inductor = backend.is_null() || backend == "inductor";
  return loops.anchor_bytes > 0 && config.tolerance.mode == Tolerance::Mode::Auto &&
         capture_of(config.backend.text) == Capture::Compiled && is_inductor &&
         !(config.has(Check::Accumulation) && loops.has_other_reference);
}

// What is worth recording beside fingerprints.
struct Extras {
  std::set<Site> keep;
  std::set<std::string> writes;
  bool anchors = false;

  bool operator==(const Extras&) const = default;
};

// Nothing if the runner cannot make these runs. The bare run is made only if none is given.
std::optional<Baseline> run_all(const Config& config, Loops loops, Runs& runs, const Extras& extras,
                                const Side* bare = nullptr) {
  Baseline baseline{.loops = loops,
                    .writes = extras.writes,
                    .has_input_grads = extras.anchors,
                    .keep = extras.keep,
                    .notes_layers = config.has(Check::Accumulation)};
  // A script cannot ask `run.is_reference`, so its own torch.compile is turned off for it.
  if (loops.is_script && !loops.has_other_reference &&
      capture_of(config.backend.text) != Capture::Nothing) {
    baseline.reference_plan.stage = Stage::None;
  }
  const auto plan = [&](Role role, const std::string& purpose) {
    return baseline.full_plan(role,
                              concat(purpose, extras.keep.empty() ? "" : ", keeping values",
                                     extras.writes.empty() ? "" : ", with unwatched tensors"));
  };
  constexpr const char* kProbed = "candidate";
  constexpr const char* kBare = "candidate without probes";
  if (!extras.anchors) {
    runs.expect(plan(Role::Candidate, kProbed));
    if (bare == nullptr) runs.expect(plan(Role::Bare, kBare));
  }
  baseline.reference = runs.run(plan(Role::Reference, "reference"));
  if (!baseline.reference || (extras.anchors && baseline.reference->facts.failure))
    return std::nullopt;
  const std::vector<Anchoring> windows = extras.anchors
                                             ? plan_windows(*baseline.reference, loops.anchor_bytes)
                                             : std::vector<Anchoring>();
  const auto anchored = [&](Role role, const std::string& purpose) {
    return windows.empty() ? plan(role, purpose)
                           : with_anchors(plan(role, purpose), role, windows[0]);
  };
  const auto run = [&](Side& side, const std::string& purpose) {
    RunPlan made = anchored(side.role, purpose);
    side.kept = made.anchoring;
    return runs.run(std::move(made));
  };
  if (bare == nullptr) runs.expect(anchored(Role::Bare, kBare));
  if (extras.anchors) runs.expect(rerun_plan(baseline));
  baseline.probed.trace = run(baseline.probed, kProbed);
  if (!baseline.probed.trace || (extras.anchors && baseline.probed.trace->facts.failure))
    return std::nullopt;
  const Trace& candidate = *baseline.probed.trace;
  baseline.pairing = {.whole_batch = is_whole_batch(config, loops, *baseline.reference, candidate),
                      .compiles_same_loop = !loops.has_other_reference &&
                                            candidate.facts.capture() == Capture::Compiled,
                      .narrower_eps = narrower_eps(*baseline.reference, candidate)};
  baseline.probed.comparison = baseline.compare_as(config, baseline.probed);
  if (loads_otherwise(baseline) && !candidate.facts.has_fixed_batches && runs.share_batches())
    return run_all(config, loops, runs, extras);
  baseline.other_data = other_data(baseline);
  if (baseline.other_data) return baseline;
  if (bare != nullptr) baseline.bare.kept = bare->kept;
  if (TracePtr trace = bare != nullptr ? bare->trace : run(baseline.bare, kBare)) {
    baseline.bare.trace = std::move(trace);
    baseline.has_bare = true;
  }
  if (extras.anchors && baseline.bare.trace->facts.failure) return std::nullopt;
  baseline.bare.comparison = baseline.compare_as(config, baseline.bare);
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
  if (role == Role::Bare) return {.role = role, .purpose = std::move(purpose)};
  RunPlan made = role == Role::Reference ? reference_plan : probed_plan;
  made.purpose = std::move(purpose);
  made.writes = writes;
  made.probe_input_grads = has_input_grads;
  return made;
}

RunPlan Baseline::full_plan(Role role, std::string purpose) const {
  RunPlan made = plan(role, std::move(purpose));
  made.keep = keep;
  made.shelves_values = !keep.empty();
  made.note_layers = role != Role::Bare && notes_layers;
  made.tape_captures = made.role == Role::Candidate;
  return made;
}

Comparison Baseline::compare_as(const Config& config, const Side& side) const {
  return side.role == Role::Bare
             ? compare_bare(config, *reference, *side.trace, probed.comparison, noise, pairing,
                            side.local)
             : gradaudit::compare(config, *reference, *side.trace, noise, pairing, side.local);
}

void Baseline::compare(const Config& config) {
  for (Side* side : {&probed, &bare}) side->comparison = compare_as(config, *side);
}

std::uint64_t Baseline::lost() const {
  return std::max({reference->lost, probed.trace->lost, bare.trace->lost});
}

double Baseline::sensitivity() const {
  return std::max(
      {measure_sensitivity(probed.comparison), path_sensitivity.value_or(0), loops.least_error});
}

Baseline run_baseline(const Config& config, Loops loops, Runs& runs) {
  // Values are costly, so they are kept only where fingerprints left doubt. A loop that is not
  // repeatable may raise new doubts in the rerun.
  constexpr int kMostReruns = 2;
  Extras extras{.anchors = expects_rounding(config, loops)};
  std::optional<Baseline> first = run_all(config, loops, runs, extras);
  // Anchors take memory and disk, so only a run without them may blame the loop for a failure.
  if (!first && std::exchange(extras.anchors, false)) {
    loops.anchor_bytes /= 4;  // For the next attempt at them.
    first = run_all(config, loops, runs, extras);
  }
  if (!first) throw std::logic_error("a runner must make the reference and the candidate");
  Baseline baseline = std::move(*first);
  const TracePtr untouched = baseline.reference;  // No candidate had run before it.
  for (int rerun = 0; rerun < kMostReruns && !baseline.other_data; ++rerun) {
    const Extras before = extras;
    extras.keep.merge(undecided_sites(baseline));
    // Probing them takes a dispatch mode, under which nothing is compiled.
    if (!baseline.pairing.whole_batch && baseline.probed.trace->facts.compilation.graphs == 0 &&
        rerun == 0) {
      extras.writes = baseline.probed.trace->tape.unwatched_writes;
    }
    if (extras == before) break;
    std::optional<Baseline> fuller =
        run_all(config, loops, runs, extras,
                extras.keep.empty() && baseline.has_bare ? &baseline.bare : nullptr);
    if (!fuller || fuller->reference->facts.failure) break;
    baseline = std::move(*fuller);
    baseline.unrepeated = find_unrepeated(config, *untouched, *baseline.reference);
  }
  return baseline;
}

bool Root::is_first_difference() const {
  return std::all_of(side->comparison.outcomes.data(), outcome, std::mem_fn(&Outcome::bitwise));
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
