#include "checks/audit.h"

#include <algorithm>

#include "checks/coverage.h"
#include "checks/divergence.h"
#include "checks/parity.h"
#include "checks/values.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// The record that stands in `rerun` where `record` stands in `original`.
const Record* counterpart(const Outcome& fault, const Record* record, const Trace& original,
                          const Trace& rerun) {
  const auto records_of = [&fault](const Trace& trace) -> std::span<const Record> {
    if (fault.before_step) return trace.start;
    const Step* step = trace.find_step(fault.step);
    return step == nullptr ? std::span<const Record>() : step->records;
  };
  auto earlier = std::count_if(records_of(original).data(), record, [record](const Record& other) {
    return other.site == record->site;
  });
  for (const Record& other : records_of(rerun)) {
    if (other.site == record->site && earlier-- == 0) return &other;
  }
  return nullptr;
}

// Runs both sides again up to the fault, and keeps that one tensor's values.
void add_values(Finding& finding, const Root& root, const Parity& parity, Runs& runs) {
  const Outcome& fault = *root.outcome;
  if (fault.mismatch != Mismatch::Values && fault.mismatch != Mismatch::Nonfinite) return;
  if (have_values(*fault.reference, *fault.candidate)) {
    add_error_map(finding, map_errors(*fault.reference, *fault.candidate));
    return;
  }
  const auto rerun = [&](Role role, const char* whose) {
    return runs.run({.role = role,
                     .purpose = concat(whose, " values of ", printable(describe(fault.site()))),
                     .last_step = fault.step,
                     .keep = {fault.site()},
                     .keep_step = fault.step});
  };
  const TracePtr reference = rerun(Role::Reference, "the reference's");
  const TracePtr candidate = rerun(root.side->role, "the candidate's");
  const Record* expected = counterpart(fault, fault.reference, *parity.reference, *reference);
  const Record* got = counterpart(fault, fault.candidate, *root.side->trace, *candidate);
  const auto repeats = [](const Record* again, const Record* first) {
    return again != nullptr && again->fingerprint.hash == first->fingerprint.hash;
  };
  finding.evidence["reference_repeats"] = repeats(expected, fault.reference);
  finding.evidence["candidate_repeats"] = repeats(got, fault.candidate);
  if (!repeats(expected, fault.reference)) {
    finding.details.push_back({"rerun", "the reference gave other values when it ran again"});
  }
  if (expected != nullptr && got != nullptr && have_values(*expected, *got) &&
      expected->shape == got->shape && expected->dtype == got->dtype) {
    add_error_map(finding, map_errors(*expected, *got));
  }
}

// Probes change timing and fusion, so each candidate run may show a fault that the other hides.
void add_probe_effect(Finding& finding, const Root& root, const Parity& parity) {
  const auto& outcomes = root.side->comparison.outcomes;
  const bool in_bare = parity.bare.comparison.first_fault() != nullptr;
  const bool in_probed = parity.probed.comparison.first_fault() != nullptr;
  const bool bare_could_see = std::ranges::any_of(outcomes, [](const Outcome& outcome) {
    return outcome.faulty() && outcome.site().kind == Kind::State;
  });
  finding.evidence["with_probes"] = in_probed;
  finding.evidence["without_probes"] = in_bare;
  if (!in_probed) {
    finding.details.push_back({"probes", "only the run without probes shows this fault"});
  } else if (!in_bare && bare_could_see && !parity.bare.trace->facts.failure) {
    finding.details.push_back({"probes", "only the run with probes shows this fault"});
  }
}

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

// Files a finding, or a note if the config allows it. Returns whether it was allowed.
bool file(const Config& config, Finding finding, Report& report) {
  const bool allowed =
      finding.cause && allows(config, *finding.cause, finding.site ? finding.site->name : "");
  if (allowed) finding.message += " (allowed by the config)";
  (allowed ? report.notes : report.findings).push_back(std::move(finding));
  return allowed;
}

void add_findings(const Config& config, const Parity& parity, Runs& runs, Report& report) {
  for (auto root = first_root(parity); root; root = next_root(*root)) {
    Finding finding = describe_divergence(*root->outcome, root->side->comparison);
    add_values(finding, *root, parity, runs);
    add_probe_effect(finding, *root, parity);
    if (!file(config, std::move(finding), report)) {
      report.summary = summarize_fault(*root);
      break;
    }
    report.coverage.not_checked.push_back(concat("whatever differs from step ", root->outcome->step,
                                                 " on as a consequence of the allowed finding at ",
                                                 describe(root->outcome->site())));
  }
  const auto& failure = parity.probed.trace->facts.failure ? parity.probed.trace->facts.failure
                                                           : parity.bare.trace->facts.failure;
  if (failure && !file(config, describe_failure(*failure), report) && report.summary.empty()) {
    report.summary = failure->step ? concat("the candidate stopped in step ", *failure->step)
                                   : "the candidate stopped outside a step";
  }
}

void check_patterns(const Config& config, const Parity& parity) {
  const Facts& candidate = parity.probed.trace->facts;
  std::set<std::string> names = parity.reference->facts.names;
  names.insert(candidate.names.begin(), candidate.names.end());
  // Otherwise a better account exists: that nothing was watched, or why the run stopped.
  if (parity.reference->facts.watched && !candidate.failure) require_matches(config, names);
}

}  // namespace

Report audit(const Config& config, const Runner& runner) {
  Runs runs(runner);
  const Parity parity = run_parity(config, runs);
  check_patterns(config, parity);
  const Trace& reference = *parity.reference;
  const Trace& candidate = *parity.probed.trace;
  const Comparison& comparison = parity.probed.comparison;

  Report report;
  report.backend = candidate.facts.backend;
  report.device = candidate.facts.device;
  report.coverage = measure_coverage(reference, candidate, comparison);
  report.sensitivity = measure_sensitivity(comparison);

  // With records missing, any difference may be an artefact.
  if (const auto lost = std::max({reference.lost, candidate.lost, parity.bare.trace->lost})) {
    report.obstacles.push_back({concat("records were lost: the probe log had no room for ", lost),
                                "probe fewer sites, or put less work in one step"});
  } else {
    add_findings(config, parity, runs, report);
  }
  if (!report.findings.empty()) {
    report.verdict = Verdict::Fail;
    return report;
  }
  if (report.obstacles.empty()) {
    report.obstacles = find_obstacles(config, reference, candidate, comparison);
  }
  report.bitwise =
      !comparison.outcomes.empty() && comparison.bitwise() && parity.bare.comparison.bitwise();
  if (!report.obstacles.empty()) {
    report.summary = "this audit could not have seen a bug";
    return report;
  }
  report.verdict = Verdict::Pass;
  const char* state = report.bitwise ? "equal bit for bit" : "within tolerance";
  report.summary = concat(first_root(parity) ? "no finding but the allowed" : state, " in ",
                          counted(report.coverage.steps, "step"));
  return report;
}

}  // namespace gradaudit
