#include "checks/shards.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <memory>

#include "checks/causes/causes.h"
#include "checks/checks.h"
#include "checks/doubts.h"
#include "checks/explain/divergence.h"
#include "checks/runs/repetition.h"
#include "checks/shards/blame.h"
#include "checks/shards/join.h"
#include "checks/shards/samples.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr auto kUnlike = Obstacle::Sort::Comparison;
constexpr std::size_t kPartsShown = 3;

// A recording of one process has sketches that were summed in floats, and hashes of another kind.
constexpr double kLeastStoredError = 1e-6;

// As the ranks have it.
std::string shapes_of(const Trace& joined, const std::string& name) {
  std::set<std::string> shapes;
  for (const Copies& copies : pieces_of(joined, {name, Kind::State}, std::nullopt))
    shapes.insert(bracketed(copies[0].record->shape));
  return list_some({shapes.begin(), shapes.end()}, kPartsShown);
}

// Parameters that were not compared.
void file_unmatched(Audit& audit) {
  const Trace& reference = *audit.baseline().reference;
  const Trace& candidate = *audit.baseline().probed.trace;
  if (candidate.steps.empty()) return;
  std::set<std::string> trained = reference.facts.optimized;
  for (const Step& step : reference.steps) {
    for (const Record& record : step.records) {
      if (is_gradient(record.site.kind)) trained.insert(record.site.name);
    }
  }
  std::vector<std::string> unplaced;
  std::vector<std::string> absent;
  for (const std::string& name : trained) {
    const auto is_unplaced = [&name](const Trace& trace) {
      const auto found = trace.unreadable.find({name, Kind::State});
      return found != trace.unreadable.end() && found->second == kUnplaced;
    };
    if (is_unplaced(candidate) || is_unplaced(reference)) unplaced.push_back(name);
    if (!candidate.facts.names.contains(name)) absent.push_back(name);
  }
  if (!unplaced.empty()) {
    audit.casebook.obstacles.push_back(
        {concat("the ranks' parts of ", list_some(unplaced, kPartsShown),
                " do not make up the reference's tensors: the first has the shape ",
                shapes_of(reference, unplaced[0]), " there, and ",
                shapes_of(candidate, unplaced[0]), " here"),
         "build the same model on both sides, and let the reference have it whole; a recording "
         "places a plain tensor only if a rule under shards has its dimension, and all ranks have "
         "equal parts",
         kUnlike});
  }
  if (!absent.empty()) {
    audit.casebook.obstacles.push_back(
        {concat("no rank has ", list_some(absent, kPartsShown)),
         "keep the whole model's names on each rank, as a ModuleDict of layers does", kUnlike});
  }
}

Finding explain_start(const Baseline& baseline, const Outcome& fault, const JoinedRuns& runs) {
  Finding finding = describe_divergence(fault, baseline.probed.comparison, false);
  std::vector<std::string> names;
  for (const Outcome& outcome : baseline.probed.comparison.outcomes) {
    if (outcome.before_step && outcome.faulty()) names.push_back(outcome.site().name);
  }
  if (const auto stray = find_stray(*baseline.probed.trace, names, runs.cutter())) {
    blame_stray(*stray, finding);
  } else if (fault.step == 0) {
    finding.message = "the two sides start from other weights";
    finding.fix =
        "build the whole model from one seed on every rank and shard it afterwards, or load the "
        "same checkpoint on both sides";
  }
  return finding;
}

// Two ranks whose copies of the state have parted.
std::optional<std::pair<int, int>> parted_copies(const Trace& candidate, const Outcome& fault) {
  if (fault.site().kind != Kind::State || !candidate.facts.optimized.contains(fault.site().name))
    return {};
  for (const Copies& copies : pieces_of(candidate, fault.site(), fault.step)) {
    for (const auto& [rank, piece] : copies) {
      if (distance(copies[0].record->fingerprint, piece->fingerprint).relative() > fault.error / 2)
        return std::pair(copies[0].rank, rank);
    }
  }
  return {};
}

// For a difference that no reduction accounts for.
void explain_otherwise(const Baseline& baseline, const Outcome& fault, const Samples& samples,
                       const JoinedRuns& runs, Finding& finding) {
  const Trace& candidate = *baseline.probed.trace;
  const MaybeDiagnosis setting = causes::unlike_setting(*baseline.reference->find_step(fault.step),
                                                        *candidate.find_step(fault.step));
  if (setting && fault.site().kind == Kind::State) {
    apply(*setting, finding);
  } else if (const auto ranks = parted_copies(candidate, fault)) {
    finding.cause = Cause::RanksDisagree;
    finding.rank = ranks->second;
    finding.message = concat("after the update, this parameter differs between rank ",
                             ranks->second, " and rank ", ranks->first);
    finding.fix = "make the same update on all ranks, or send each owner's result to the others";
  } else if (samples.are_split && !candidate.facts.batch_norms.empty()) {
    finding.cause = Cause::BatchStatistics;
    finding.message = concat(*candidate.facts.batch_norms.begin(),
                             " normalises by the statistics of each rank's part of the batch");
    finding.fix = "use SyncBatchNorm, or for this audit put those layers in eval mode";
  } else if (const std::optional<Stray>& stray = runs.splits().unlike_others) {
    blame_stray(*stray, finding);
    finding.measure.clear();
  } else if (is_gradient(fault.site().kind) && fault.mismatch == Mismatch::Values) {
    finding.source = runs.lines_of(0, fault.step).outside_autograd;
    finding.message =
        "the ranks' gradient is not the reference's, and no factor or missing reduction accounts "
        "for it";
    finding.fix =
        finding.source
            ? "autograd does not know this collective; use the one from "
              "torch.distributed.nn.functional"
            : "see first that the ranks' loss is the reference's: its collectives, its masks, and "
              "its count of tokens over all ranks. Clip only after the reduction";
    std::vector<std::string> extra;
    std::ranges::set_difference(candidate.facts.optimized, baseline.reference->facts.optimized,
                                std::back_inserter(extra));
    if (!extra.empty()) {
      finding.details.push_back(
          {"see",
           concat("only the ranks train ", list_some(extra, kPartsShown),
                  "; if the reference ties such a weight, sum the gradients of its copies")});
    }
  }
}

std::optional<Obstacle> doubt_about(const Baseline& baseline, const Root& root,
                                    const Finding& finding, double eps) {
  if (is_only_a_phase(finding) && baseline.reference->facts.draws) {
    return Obstacle{"the model draws random numbers, and ranks draw others than one process",
                    "for this audit, turn off dropout and all else that is random in the model",
                    kUnlike};
  }
  if (auto obstacle = unmeasured_rounding(baseline, *root.outcome, eps)) return obstacle;
  return doubt_of(baseline, root, finding);
}

// Such a start makes noise runs useless.
bool file_other_start(Audit& audit, const JoinedRuns& runs) {
  const Baseline& baseline = audit.baseline();
  const std::optional<Root> root = first_root(baseline);
  if (!root || !root->outcome->before_step || root->outcome->step > 0) return false;
  if (root->outcome->mismatch == Mismatch::Values && root->outcome->error <= runs.eps())
    return false;
  audit.casebook.findings.push_back(explain_start(baseline, *root->outcome, runs));
  return true;
}

void file_difference(Audit& audit, const JoinedRuns& runs, const Root& root) {
  const Baseline& baseline = audit.baseline();
  const Trace& candidate = *baseline.probed.trace;
  const Outcome& fault = *root.outcome;
  Casebook& casebook = audit.casebook;
  if (fault.before_step) {
    casebook.findings.push_back(explain_start(baseline, fault, runs));
    return;
  }
  Samples samples = compare_samples(*baseline.reference, candidate, fault.step);
  if (samples.difference && candidate.facts.is_script && !samples.are_repeated) {
    casebook.obstacles.push_back({samples.difference->message, samples.difference->fix, kUnlike});
    return;
  }
  if (samples.difference) {
    casebook.findings.push_back(std::move(*samples.difference));
    return;
  }
  std::optional<Finding> finding =
      blame_reduction(candidate, baseline.probed.comparison, fault,
                      [&](int rank) { return runs.lines_of(rank, fault.step); });
  if (!finding) {
    finding = describe_divergence(fault, baseline.probed.comparison, false);
    explain_otherwise(baseline, fault, samples, runs, *finding);
  }
  if (auto obstacle = doubt_about(baseline, root, *finding, runs.eps())) {
    casebook.obstacles.push_back(std::move(*obstacle));
  } else {
    casebook.findings.push_back(std::move(*finding));
  }
}

// Ranks mostly go wrong by a factor, which a norm shows long before a distance does.
void file_resolutions(const Baseline& baseline, Casebook& casebook) {
  for (const Outcome& outcome : baseline.probed.comparison.outcomes) {
    const Wobble* noise = outcome.whole() ? baseline.noise.of(outcome.reference) : nullptr;
    if (noise == nullptr || !is_gradient(outcome.site().kind)) continue;
    const Fingerprint& expected = outcome.reference->fingerprint;
    if (expected.unmasked_norm == 0) continue;
    const double drift =
        norm_change(expected, outcome.candidate->fingerprint) / expected.unmasked_norm;
    const double limit = drift_limit(*noise, outcome.candidate->dtype) + baseline.loops.least_error;
    casebook.resolutions.push_back(noise->erratic ? INFINITY : limit + drift);
  }
}

void check_shards(Audit& audit, const JoinedRuns& runs) {
  const Baseline& baseline = audit.baseline();
  Casebook& casebook = audit.casebook;
  file_unmatched(audit);
  if (baseline.lost() == 0 && casebook.obstacles.empty() && !file_other_start(audit, runs)) {
    const std::optional<Root> root = audit.first_difference();
    if (baseline.unrepeated) {
      casebook.obstacles.push_back(obstacle_of(*baseline.unrepeated));
    } else if (root) {
      file_difference(audit, runs, *root);
    }
  }
  // Probe rules may leave out all in which the ranks differ.
  if (casebook.findings.empty() && casebook.obstacles.empty() && audit.config.probes.empty()) {
    if (auto finding = find_repeated_work(*baseline.probed.trace))
      casebook.findings.push_back(std::move(*finding));
  }
  if (audit.config.tolerance.mode == Tolerance::Mode::Auto) file_resolutions(baseline, casebook);
  // All that follows differs, and a pass would vouch for it.
  if (!casebook.findings.empty() && first_fault(audit.config, casebook) == nullptr) {
    casebook.obstacles.push_back(
        {"nothing can be compared after an allowed finding, since the sides have parted",
         "take that difference out of the loop for this audit", kUnlike});
  }
  const Facts& facts = baseline.probed.trace->facts;
  if (facts.failure) casebook.findings.push_back(describe_failure(*facts.failure, facts));
  casebook.gaps.push_back(
      {"activations and their gradients, which ranks split in ways of their own"});
}

}  // namespace

Report audit_ranks(const Config& config, RanksRunner runner, std::optional<Casebook> stored) {
  if (!stored && (!config.has(Check::Parity) || config.has(Check::Accumulation)))
    throw ConfigError("between two numbers of ranks there is only check: parity");
  Config of_parity = config;
  of_parity.checks = {Check::Parity};
  const Loops loops{.has_other_reference = true,
                    .joins_ranks = true,
                    .least_error = stored ? kLeastStoredError : 0};
  JoinedRuns runs(of_parity, std::move(runner), loops.least_error);
  const Runner joined = [&runs](const RunPlan& plan) { return runs.answer(plan); };
  auto audit = std::make_unique<Audit>(of_parity, joined, loops);
  if (!stored && first_root(audit->baseline()) && audit->baseline().reference->facts.draws) {
    runs.leave_out_dropout();
    audit = std::make_unique<Audit>(of_parity, joined, loops);
  }
  if (stored) audit->casebook = std::move(*stored);
  check_shards(*audit, runs);
  check_activity(*audit);
  for (const std::string_view check : names_of(config.checks)) {
    if (check != kCheckNames[0])
      audit->casebook.gaps.push_back(
          {concat("check: ", check, ", which takes equal numbers of ranks")});
  }
  const std::size_t ranks = audit->baseline().probed.trace->ranks.size();
  Report report = conclude(*audit);
  report.title = concat(counted(audit->baseline().reference->ranks.size(), "rank"), " vs ", ranks);
  report.coverage.ranks = static_cast<int>(ranks);
  return report;
}

}  // namespace gradaudit
