// Parameters and final gradients that differ between ranks which should have the same: those that
// DDP or a DTensor replicates them on, or all, if they are the same on all in the reference.
#include <algorithm>
#include <iomanip>
#include <map>

#include "checks/checks.h"
#include "src/text.h"

namespace gradaudit {
namespace {

// Each site's last record in a step, on one rank.
using BySite = std::map<Site, const Record*>;

std::vector<BySite> on_each_rank(const Trace& trace, int index, bool before_step) {
  std::vector<BySite> ranks;
  for (const Trace& rank : trace.ranks) {
    BySite& sites = ranks.emplace_back();
    const Step* step = rank.find_step(index);
    if (step == nullptr) continue;
    for (const Record& record : before_step ? rank.start : step->records) {
      sites[record.site] = &record;
    }
  }
  return ranks;
}

bool is_same_everywhere(const Site& site, const std::vector<BySite>& ranks) {
  return !ranks.empty() && std::ranges::all_of(ranks, [&](const BySite& sites) {
    return sites.contains(site) && ranks[0].contains(site) &&
           !sites.at(site)->fingerprint.is_zero() &&
           sites.at(site)->fingerprint.hash == ranks[0].at(site)->fingerprint.hash;
  });
}

// The ranks that have one copy of a site, by what they hold.
using Camps = std::map<std::uint64_t, std::vector<int>>;

Finding describe_split(const Site& site, const Camps& camps, const std::vector<BySite>& ranks) {
  std::vector<std::vector<int>> parties;
  for (const auto& [hash, members] : camps) parties.push_back(members);
  std::ranges::sort(parties, {}, [](const std::vector<int>& members) {
    return std::pair(-std::ssize(members), members[0]);
  });
  const int usual = parties[0][0];
  const int odd = std::ranges::min(std::span(parties).subspan(1))[0];
  const auto norm = [&](int rank) { return ranks[rank].at(site)->fingerprint.norm; };
  const bool is_state = site.kind == Kind::State;
  return {.cause = Cause::RanksDisagree,
          .site = site,
          .rank = odd,
          .message = concat("this replicated ", is_state ? "parameter" : "gradient",
                            " differs between rank ", odd, " and rank ", usual),
          .fix = is_state ? "give every rank the same start, optimizer settings and schedule, and "
                            "skip an update on all ranks or on none"
                          : "reduce the gradients before the update: keep the last micro-batch, "
                            "forward and backward, out of no_sync, and call the DDP wrapper",
          .evidence = {{"ranks", parties}, {"norms", {number(norm(usual)), number(norm(odd))}}},
          .measure = concat("norm ", std::setprecision(9), norm(odd), " against ", norm(usual))};
}

// A skipped reduction explains a final gradient that differs from the reference's, and any weights
// that a fit finds. State that differs has better accounts on the rank where it went wrong.
Place place_of(const Site& site, const Config& config, const Step* reference) {
  if (site.kind == Kind::State) return {Place::Part::End};
  if (config.has(Check::Accumulation) || reference == nullptr) return {Place::Part::Reduction};
  const auto& records = reference->records;
  const auto first = std::ranges::find_if(
      records, [](const Record& record) { return record.site.kind == Kind::FinalGrad; });
  return {.record = first - records.begin(), .is_at_record = false};
}

// In the order of execution.
std::vector<Finding> disagreements_in(const Config& config, const Trace& reference,
                                      const Trace& candidate, const Step& step, bool before_step) {
  const std::vector<BySite> ranks = on_each_rank(candidate, step.index, before_step);
  const std::vector<BySite> expected = on_each_rank(reference, step.index, before_step);
  std::vector<Finding> found;
  for (const Record& record : before_step ? candidate.start : step.records) {
    const Site& site = record.site;
    if (site.kind != Kind::State && site.kind != Kind::FinalGrad) continue;
    if (!select(config, site)) continue;
    const std::optional<int> leader = candidate.facts.leader_of(site.name);
    // Equal state proves nothing, since shards may start from one seed.
    if (!leader && (site.kind == Kind::State || !is_same_everywhere(site, expected))) continue;
    Camps camps;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      if (ranks[rank].contains(site) &&
          candidate.ranks[rank].facts.leader_of(site.name) == leader) {
        camps[ranks[rank].at(site)->fingerprint.hash].push_back(rank);
      }
    }
    if (camps.size() < 2) continue;
    Finding& finding = found.emplace_back(describe_split(site, camps, ranks));
    finding.step = step.index;
    finding.summary = concat("the ranks disagree in step ", step.index);
    finding.place = before_step ? Place{Place::Part::StartOfRanks}
                                : place_of(site, config, reference.find_step(step.index));
    if (before_step) finding.message += " before the step";
  }
  return found;
}

}  // namespace

// It files the first that the config allows, and the first that it does not.
void check_ranks(Audit& audit) {
  const Baseline& baseline = audit.baseline();
  if (baseline.lost() > 0) return;
  bool has_allowed = false;
  const auto finds_fault = [&](const Trace& candidate, const Step& step, bool before_step) {
    for (Finding& finding :
         disagreements_in(audit.config, *baseline.reference, candidate, step, before_step)) {
      const bool allowed = is_allowed(audit.config, finding);
      if (allowed && std::exchange(has_allowed, true)) continue;
      audit.casebook.findings.push_back(std::move(finding));
      if (!allowed) return true;
    }
    return false;
  };
  for (const Side* side : {&baseline.probed, &baseline.bare}) {
    const Trace& candidate = *side->trace;
    if (candidate.ranks.size() < 2 || candidate.steps.empty()) continue;
    if (finds_fault(candidate, candidate.steps[0], true)) return;
    for (const Step& step : candidate.steps) {
      if (finds_fault(candidate, step, false)) return;
    }
  }
}

}  // namespace gradaudit
