#include "checks/parity.h"

#include <unordered_set>

namespace gradaudit {
namespace {

Parity run_all(const Config& config, Runs& runs, const std::set<Site>& keep) {
  const std::string suffix = keep.empty() ? "" : ", keeping values";
  Parity parity;
  parity.reference =
      runs.run({.role = Role::Reference, .purpose = "reference" + suffix, .keep = keep});
  const TracePtr probed =
      runs.run({.role = Role::Candidate, .purpose = "candidate" + suffix, .keep = keep});
  const TracePtr bare =
      runs.run({.role = Role::Bare, .purpose = "candidate without probes" + suffix, .keep = keep});
  parity.probed = {Role::Candidate, probed, compare(config, *parity.reference, *probed)};
  parity.bare = {Role::Bare, bare,
                 compare_bare(config, *parity.reference, *bare, parity.probed.comparison)};
  return parity;
}

// Sites that fingerprints could not judge.
std::set<Site> undecided_sites(const Parity& parity) {
  std::set<Site> sites;
  for (const Side* side : {&parity.probed, &parity.bare}) {
    for (const Outcome& outcome : side->comparison.outcomes) {
      if (outcome.needs_values) sites.insert(outcome.site());
    }
  }
  return sites;
}

}  // namespace

Parity run_parity(const Config& config, Runs& runs) {
  // Values are costly, so they are kept only where fingerprints left doubt. A loop that is not
  // repeatable may raise new doubts in the rerun.
  constexpr int kMostReruns = 2;
  std::set<Site> keep;
  for (int rerun = 0;; ++rerun) {
    Parity parity = run_all(config, runs, keep);
    const std::size_t kept = keep.size();
    keep.merge(undecided_sites(parity));
    if (keep.size() == kept || rerun == kMostReruns) return parity;
  }
}

std::optional<Root> first_root(const Parity& parity) {
  const Outcome* probed = parity.probed.comparison.first_fault();
  const Outcome* bare = parity.bare.comparison.first_fault();
  if (bare != nullptr && (probed == nullptr || bare->step < probed->step)) {
    return Root{&parity.bare, bare};
  }
  return probed != nullptr ? std::optional(Root{&parity.probed, probed}) : std::nullopt;
}

std::optional<Root> next_root(const Root& root) {
  const std::vector<Outcome>& outcomes = root.side->comparison.outcomes;
  std::unordered_set<Site, SiteHash> reached;
  std::unordered_set<Site, SiteHash> spared;
  for (const Outcome& outcome : outcomes) {
    if (outcome.step <= root.outcome->step + 1) {
      if (!outcome.bitwise) reached.insert(outcome.site());
      // Integers and zeros can stay equal by chance.
      const Record& record = outcome.either();
      const bool telling = is_floating(record.dtype) && !record.fingerprint.is_zero();
      if (outcome.step > root.outcome->step && telling) spared.insert(outcome.site());
    } else if (outcome.faulty() && spared.contains(outcome.site()) &&
               !reached.contains(outcome.site())) {
      return Root{root.side, &outcome};
    }
  }
  return std::nullopt;
}

}  // namespace gradaudit
