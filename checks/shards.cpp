#include "checks/shards.h"

#include <cmath>
#include <memory>

#include "checks/checks.h"
#include "checks/explain/divergence.h"
#include "checks/runs/repetition.h"
#include "checks/shards/differences.h"
#include "checks/shards/runs.h"
#include "checks/shards/samples.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// A recording of one process has sketches that were summed in floats, and hashes of another kind.
constexpr double kLeastStoredError = 1e-6;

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
         "take that difference out of the loop for this audit", Obstacle::Sort::Comparison});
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
