#include "checks/runs/baseline.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "src/text.h"

namespace gradaudit {
namespace {

void compare_sides(const Config& config, Parity& parity) {
  const Trace& reference = *parity.reference;
  parity.probed.comparison = compare(config, reference, *parity.probed.trace, parity.noise);
  parity.bare.comparison =
      compare_bare(config, reference, *parity.bare.trace, parity.noise, parity.probed.comparison);
}

Parity run_all(const Config& config, Runs& runs, const std::set<Site>& keep) {
  const auto run = [&](Role role, const std::string& purpose) {
    return runs.run({.role = role,
                     .purpose = purpose + (keep.empty() ? "" : ", keeping values"),
                     .keep = keep,
                     .tape_captures = role == Role::Candidate});
  };
  TracePtr reference = run(Role::Reference, "reference");
  TracePtr probed = run(Role::Candidate, "candidate");
  TracePtr bare = run(Role::Bare, "candidate without probes");
  return compare_runs(config, std::move(reference), std::move(probed), std::move(bare));
}

// Then no rounding has built up before the first compared step, and no noise should.
bool starts_alike(const Parity& parity) {
  const auto is_alike = [](const Outcome& outcome) {
    return !outcome.before_step || outcome.bitwise;
  };
  const std::vector<Outcome>& probed = parity.probed.comparison.outcomes;
  return !probed.empty() && probed[0].before_step && std::ranges::all_of(probed, is_alike) &&
         std::ranges::all_of(parity.bare.comparison.outcomes, is_alike);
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

Parity compare_runs(const Config& config, TracePtr reference, TracePtr probed, TracePtr bare) {
  Parity parity{
      std::move(reference), {Role::Candidate, std::move(probed)}, {Role::Bare, std::move(bare)}};
  compare_sides(config, parity);
  return parity;
}

bool may_be_rounding(const Config& config, const Parity& parity) {
  const std::optional<Root> root = first_root(parity);
  if (!root) return false;
  const Mismatch mismatch = root->outcome->mismatch;
  if (mismatch == Mismatch::DType || mismatch == Mismatch::Device ||
      mismatch == Mismatch::RequiresGrad)
    return false;
  const std::optional<Tolerance> tolerance = select(config, root->outcome->site());
  return tolerance && tolerance->mode == Tolerance::Mode::Auto;
}

void allow_for_rounding(const Config& config, Runs& runs, Parity& parity) {
  if (!runs.can_run()) {
    if (!parity.add_stored_noise) return;
    parity.add_stored_noise(parity.noise);
    compare_sides(config, parity);
    return;
  }
  const int first_noisy_step = starts_alike(parity) ? config.first_step : 0;
  std::vector<int> reaches;  // The last step of each pair so far.
  for (auto root = first_root(parity); root && may_be_rounding(config, parity);
       root = first_root(parity)) {
    // The first pair sets every step's limits. Later ones need only pass the fault, unless
    // shorter ones have just moved it on.
    const int needed = root->outcome->step + 1;
    const auto covering = std::ranges::count_if(reaches, [=](int last) { return last >= needed; });
    if (covering >= kNoisePairs) return;
    const bool whole = reaches.empty() || covering < std::ssize(reaches);
    for (const bool mirrored : {false, true}) {
      const TracePtr jittered =
          runs.run({.purpose = concat("noise run ", 2 * reaches.size() + (mirrored ? 2 : 1)),
                    .last_step = whole ? std::nullopt : std::optional(needed),
                    .jitter = jitter_of_run(2 * reaches.size() + (mirrored ? 1 : 0), config.seed,
                                            first_noisy_step),
                    .stage = Stage::None});
      if (jittered->facts.failure) parity.noise_failure = jittered->facts.failure->message;
      parity.noise.add(*parity.reference, *jittered);
    }
    reaches.push_back(whole ? std::numeric_limits<int>::max() : needed);
    compare_sides(config, parity);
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
