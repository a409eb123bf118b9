#include "checks/audit.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "checks/accumulation.h"
#include "checks/accumulation/batches.h"
#include "checks/causes/causes.h"
#include "checks/explain/compilation.h"
#include "checks/explain/divergence.h"
#include "checks/explain/explainer.h"
#include "checks/ranks.h"
#include "checks/report/coverage.h"
#include "checks/runs/baseline.h"
#include "checks/runs/capture_path.h"
#include "src/text.h"

namespace gradaudit {
namespace {

std::string summarize_fault(const Root& root) {
  const Outcome& fault = *root.outcome;
  std::size_t compared = 0;
  std::size_t faulty = 0;
  bool bitwise = true;
  bool any_earlier = false;
  for (const Outcome& outcome : root.side->comparison.outcomes) {
    if (outcome.step < fault.step) {
      any_earlier = true;
      bitwise = bitwise && outcome.bitwise;
    } else if (outcome.step == fault.step && outcome.before_step == fault.before_step) {
      ++compared;
      faulty += outcome.faulty() ? 1 : 0;
    }
  }
  const std::string count =
      concat(faulty, " of ", counted(compared, "tensor"), " differ", faulty == 1 ? "s" : "");
  if (!any_earlier)
    return concat(count, fault.before_step ? " before" : " in", " step ", fault.step);
  return concat(bitwise ? "equal bit for bit" : "within tolerance", " through step ",
                fault.step - 1, ", then ", count);
}

bool is_allowed(const Config& config, const Finding& finding) {
  return finding.cause && allows(config, *finding.cause, finding.site ? finding.site->name : "");
}

// Files a finding, or a note if the config allows it. Returns whether it was allowed.
bool file(const Config& config, Finding finding, Report& report) {
  const bool allowed = is_allowed(config, finding);
  if (allowed) finding.message += " (allowed by the config)";
  (allowed ? report.notes : report.findings).push_back(std::move(finding));
  return allowed;
}

// Ranks run the same program, so the same place in a step means the same moment.
Place place_of(const Root& root, const Trace& reference) {
  const Outcome& fault = *root.outcome;
  if (fault.before_step) return {Place::Part::Start};
  const bool in_reference = fault.reference != nullptr;
  const Step* step = (in_reference ? reference : *root.side->trace).find_step(fault.step);
  return {.record = &fault.either() - step->records.data()};
}

// Two scripts with other seeds differ in their start state too, but their inputs matter most.
void add_other_inputs(const Config& config, const Parity& parity, Explainer& explainer,
                      Report& report) {
  const Outcome* input = causes::first_other_input(parity.probed.comparison);
  const Outcome* first = parity.probed.comparison.first_fault();
  if (!parity.probed.trace->facts.is_script || input == nullptr || input == first) return;
  Finding finding = explainer.explain({&parity.probed, input});
  finding.place = {Place::Part::Inputs};
  file(config, std::move(finding), report);
}

void add_divergences(const Config& config, const Parity& parity, Runs& runs, Explainer& explainer,
                     Report& report) {
  add_other_inputs(config, parity, explainer, report);
  for (auto root = first_root(parity); root; root = next_root(*root)) {
    Finding finding = explainer.explain(*root);
    finding.place = place_of(*root, *parity.reference);
    if (is_against_whole_batch(config, *parity.probed.trace)) {
      explain_by_batches(parity, finding);
    } else {
      explain_by_sums(parity, explainer, finding);
      name_stage(config, runs, parity, *root, finding);
    }
    if (!file(config, std::move(finding), report)) {
      report.summary = summarize_fault(*root);
      break;
    }
    report.coverage.not_checked.push_back(concat("whatever differs from step ", root->outcome->step,
                                                 " on as a consequence of the allowed finding at ",
                                                 describe(root->outcome->site())));
  }
  if (!report.findings.empty() && report.findings[0].evidence.contains("different_inputs")) {
    report.summary =
        concat("the runs were fed different inputs in step ", report.findings[0].step.value_or(0));
  }
}

// It replaces the rank's later findings, which follow from it.
void add_disagreement(const Config& config, const Parity& parity, Report& report) {
  auto finding = find_disagreement(config, *parity.reference, *parity.probed.trace);
  if (!finding) finding = find_disagreement(config, *parity.reference, *parity.bare.trace);
  if (!finding || (!report.findings.empty() && !precedes(*finding, report.findings[0]))) return;
  const int step = finding->step.value_or(0);
  if (file(config, std::move(*finding), report)) return;
  report.findings.erase(report.findings.begin(), report.findings.end() - 1);
  report.summary = concat("the ranks disagree in step ", step);
}

// Returns whether that settles what differs.
bool add_accumulation(const Config& config, const Parity& parity, Runs& runs, Explainer& explainer,
                      Report& report) {
  const std::optional<Root> root = first_root(parity);
  const bool whole_batch = is_against_whole_batch(config, *parity.probed.trace);
  // Against its own eager run, a difference in the same step may have a sharper cause.
  int last_step = std::numeric_limits<int>::max();
  if (root) last_step = root->outcome->step - (whole_batch && !root->outcome->before_step ? 0 : 1);
  if (auto finding = find_accumulation_fault(parity, last_step, explainer)) {
    const int step = finding->step.value_or(0);
    if (file(config, std::move(*finding), report)) {
      report.coverage.not_checked.push_back(
          concat("whatever differs after the allowed finding in step ", step));
    } else {
      report.summary = concat("the micro-batches of step ", step, " do not add up");
    }
    return true;
  }
  const auto obstacle =
      root && whole_batch ? dropout_obstacle(runs, *parity.reference, *root) : std::nullopt;
  if (obstacle) report.obstacles.push_back(*obstacle);
  return obstacle.has_value();
}

// Whether noise runs could not change the verdict, so that they can be spared.
bool is_beyond_rounding(const Config& config, const Parity& parity, const Root& root,
                        Explainer& explainer) {
  if (!is_against_whole_batch(config, *parity.probed.trace)) return explainer.is_certain(root);
  if (root.outcome->before_step) return false;
  const auto finding = find_accumulation_fault(parity, root.outcome->step, explainer);
  return finding && !is_allowed(config, *finding);
}

// Freed memory is a fault even while nothing has reused it.
void add_freed_memory(const Config& config, const Tape& captures, Report& report) {
  if (captures.freed.empty() || !report.findings.empty()) return;
  const auto is_allowed_form = [](const Finding& note) {
    return note.cause == Cause::StaleInput || note.cause == Cause::ReboundTensor ||
           note.cause == Cause::FreedTensor;
  };
  if (std::ranges::any_of(report.notes, is_allowed_form)) return;
  Finding finding{.step = captures.freed[0].step};
  apply(causes::freed_memory(captures.freed[0], captures), finding);
  if (!file(config, std::move(finding), report)) {
    report.summary = "no tensor differs yet, but the graph uses freed memory";
  }
}

void add_failure(const Config& config, const Parity& parity, Report& report) {
  const auto& probed = parity.probed.trace->facts.failure;
  const auto& bare = parity.bare.trace->facts.failure;
  if (probed && !bare) {
    report.obstacles.push_back(
        {"the candidate runs without probes, but with them, " + probed->message,
         "leave the probes out of that code with a skip rule"});
    return;
  }
  const auto& failure = probed ? probed : bare;
  const Facts& facts = parity.bare.trace->facts;
  const bool is_compiled = facts.compilation.graphs > 0 || facts.has_compile_backend();
  if (failure && !file(config, describe_failure(*failure, is_compiled), report) &&
      report.summary.empty()) {
    report.summary = failure->step ? concat("the candidate stopped in step ", *failure->step)
                                   : "the candidate stopped outside a step";
  }
}

bool is_only_a_phase(const Finding& finding) {
  return finding.cause == Cause::WrongForward || finding.cause == Cause::WrongBackward ||
         finding.cause == Cause::WrongUpdate;
}

// A reference that differs from itself as much as noise runs found can exceed their limits too.
bool may_be_chance(const Finding& finding) {
  return is_only_a_phase(finding) && !finding.evidence.value("reference_repeats", true);
}

// Where noise runs broke off, a difference in the lower half of the digits may well be rounding.
void doubt_without_noise(const Parity& parity, Report& report) {
  const std::optional<Root> root = first_root(parity);
  if (!root || parity.noise_failure.empty()) return;
  const Outcome& fault = *root->outcome;
  if (fault.mismatch != Mismatch::Values || fault.limit > 0) return;
  if (fault.error >= std::sqrt(info(fault.either().dtype).eps)) return;
  if (std::erase_if(report.findings, is_only_a_phase) == 0) return;
  report.obstacles.push_back(
      {concat(describe(fault.site()), " is off by ", scientific(fault.error),
              ", and rounding could not be measured: in a noise run, ", parity.noise_failure),
       "let the loop run when its ops round otherwise, or give a tolerance in place of auto"});
}

void check_patterns(const Config& config, const Parity& parity) {
  const Facts& candidate = parity.probed.trace->facts;
  if (parity.reference->is_cut_off || parity.probed.trace->is_cut_off) return;
  std::set<std::string> names = parity.reference->facts.names;
  names.insert(candidate.names.begin(), candidate.names.end());
  // Otherwise a better account exists: that nothing was watched, or why the run stopped.
  if (parity.reference->facts.watched && !candidate.failure) require_matches(config, names);
}

}  // namespace

Report audit(const Config& config, const Runner& runner, Runs::Tapes tapes) {
  Runs runs(runner, tapes);
  Parity parity = run_parity(config, runs);
  return conclude(config, runs, parity);
}

Report conclude(const Config& config, Runs& runs, Parity& parity) {
  check_patterns(config, parity);
  // With records missing, any difference may be an artefact.
  const std::uint64_t lost =
      std::max({parity.reference->lost, parity.probed.trace->lost, parity.bare.trace->lost});
  const bool same_ops = !is_against_whole_batch(config, *parity.probed.trace);
  const auto path = lost == 0 && same_ops && runs.can_run()
                        ? follow_capture_path(config, runs, parity)
                        : std::nullopt;
  Explainer explainer(config, runs, parity);
  if (const auto root = first_root(parity); root && lost == 0 && may_be_rounding(config, parity)) {
    if (!is_beyond_rounding(config, parity, *root, explainer))
      allow_for_rounding(config, runs, parity);
  }
  const Trace& reference = *parity.reference;
  const Trace& candidate = *parity.probed.trace;
  const Comparison& comparison = parity.probed.comparison;

  const bool accumulates = config.check == Config::Check::Accumulation;
  Report report;
  report.check = accumulates ? "accumulation" : "parity";
  report.title = accumulates ? report.check : "eager vs " + candidate.facts.backend;
  report.grid = make_grid({&comparison, &parity.bare.comparison});
  report.backend = candidate.facts.backend;
  report.device = candidate.facts.device;
  report.coverage = measure_coverage(reference, candidate, comparison);
  report.sensitivity = std::max(measure_sensitivity(comparison), path ? path->sensitivity : 0);
  report.coverage.compilation = parity.bare.trace->facts.compilation;
  if (auto note = probe_effect_note(parity)) report.notes.push_back(*note);
  if (path) report.notes.push_back(path->note);
  if (lost > 0) {
    report.obstacles.push_back({concat("records were lost: the probe log had no room for ", lost),
                                "probe fewer sites, or put less work in one step"});
  } else {
    if (!accumulates || !add_accumulation(config, parity, runs, explainer, report)) {
      add_divergences(config, parity, runs, explainer, report);
    }
    if (auto note = accumulator_note(candidate)) report.notes.push_back(*note);
    add_freed_memory(config, candidate.tape, report);
    add_failure(config, parity, report);
    for (Finding& finding : report.findings) finding.rank = candidate.facts.rank;
    add_disagreement(config, parity, report);
  }
  if (report.sensitivity >= 1) std::erase_if(report.findings, may_be_chance);
  doubt_without_noise(parity, report);
  if (!report.findings.empty()) {
    report.verdict = Verdict::Fail;
    report.obstacles.clear();
    return report;
  }
  if (report.obstacles.empty()) {
    report.obstacles = find_obstacles(config, reference, candidate, comparison, report);
  }
  if (accumulates && report.obstacles.empty()) {
    if (auto obstacle = no_accumulation_obstacle(reference, candidate))
      report.obstacles.push_back(*obstacle);
  }
  report.bitwise = !path && !comparison.outcomes.empty() && comparison.bitwise() &&
                   parity.bare.comparison.bitwise();
  if (!report.obstacles.empty()) {
    report.summary = "this audit could not have seen a bug";
    return report;
  }
  report.verdict = Verdict::Pass;
  if (auto note = asked_note(candidate.facts); note && !path) report.notes.push_back(*note);
  if (auto note = causes::frozen_numbers_note(candidate.tape)) report.notes.push_back(*note);
  const char* state = report.bitwise ? "equal bit for bit" : "within tolerance";
  report.summary = concat(first_root(parity) ? "no finding but the allowed" : state, " in ",
                          counted(report.coverage.steps, "step"));
  return report;
}

}  // namespace gradaudit
