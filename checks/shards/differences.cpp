#include "checks/shards/differences.h"

#include <algorithm>
#include <iterator>

#include "checks/causes/causes.h"
#include "checks/doubts.h"
#include "checks/explain/divergence.h"
#include "checks/shards/blame.h"
#include "checks/shards/join.h"
#include "checks/shards/samples.h"
#include "src/text.h"

namespace gradaudit {
namespace {

constexpr auto kUnlike = Obstacle::Sort::Comparison;
constexpr std::size_t kPartsShown = 3;

// As the ranks have it.
std::string shapes_of(const Trace& joined, const std::string& name) {
  std::set<std::string> shapes;
  for (const Copies& copies : pieces_of(joined, {name, Kind::State}, std::nullopt))
    shapes.insert(bracketed(copies[0].record->shape));
  return list_some({shapes.begin(), shapes.end()}, kPartsShown);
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

}  // namespace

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

}  // namespace gradaudit
