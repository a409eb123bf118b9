#include "checks/report/coverage.h"

#include <algorithm>
#include <map>

#include "src/site_map.h"
#include "src/text.h"

namespace gradaudit {
namespace {

template <typename Sites>
std::vector<std::string> describe_all(const Sites& sites) {
  std::vector<std::string> texts;
  texts.reserve(sites.size());
  for (const Site& site : sites) texts.push_back(describe(site));
  texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
  return texts;
}

bool is_all_nan(const Record& record) {
  const auto scalars = element_count(record.shape) * info(record.dtype).scalars;
  return scalars > 0 && record.fingerprint.nans == static_cast<std::uint64_t>(scalars);
}

}  // namespace

Coverage measure_coverage(const Trace& reference, const Trace& candidate,
                          const Comparison& comparison) {
  Coverage coverage;
  coverage.steps = comparison.steps;
  coverage.replays = candidate.facts.total_replays();
  for (const std::string& limit : candidate.facts.limits) coverage.not_checked.push_back({limit});
  coverage.changed = candidate.facts.changed;
  SiteMap<bool> sites;
  std::set<Site> all_nan;
  std::set<Site> drowned;
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.whole()) continue;
    sites.get(outcome.site(), [] { return true; });
    ++coverage.tensors;
    if (!outcome.bitwise && outcome.limit >= 1) drowned.insert(outcome.site());
    if (!outcome.faulty() && is_all_nan(*outcome.reference)) all_nan.insert(outcome.site());
  }
  coverage.sites = sites.size();
  coverage.one_sided.assign(comparison.one_sided.begin(), comparison.one_sided.end());

  const auto add = [&coverage](const std::string& what, const std::vector<std::string>& names) {
    if (!names.empty()) coverage.not_checked.push_back({what, names});
  };
  std::map<std::string, std::set<Site>> unreadable;
  for (const Trace* trace : {&reference, &candidate}) {
    for (const auto& [site, what] : trace->unreadable) unreadable[what].insert(site);
  }
  for (const auto& [what, some] : unreadable) add("probes cannot read " + what, describe_all(some));
  add("seen in one run only, or more often there", describe_all(comparison.one_sided));
  add("inputs that differ while their module's outputs agree",
      describe_all(comparison.harmless_inputs));
  add("as noisy as they are large in some step", describe_all(drowned));
  add(&reference == &candidate ? "all NaN in some step" : "all NaN in both runs in some step",
      describe_all(all_nan));
  std::vector<std::string> skipped;
  skipped.reserve(comparison.skipped_steps.size());
  for (const int step : comparison.skipped_steps) skipped.push_back(concat("step ", step));
  add("gradients that overflowed, where both runs skipped the update", skipped);
  for (Gap& gap : beyond_sensitivity(comparison)) coverage.not_checked.push_back(std::move(gap));
  const auto reads_pinned = [](const Op& op) {
    return op.graph != kNoGraph && !op.escaped && !op.is_view &&
           std::ranges::any_of(op.inputs,
                               [](const Use& use) { return use.on_host && !use.shape.empty(); });
  };
  if (std::ranges::any_of(candidate.tape.ops, reads_pinned)) {
    coverage.not_checked.push_back(
        {"a graph reads pinned memory; the audit waits for the device between steps, so it sees a "
         "rewrite that comes too early only within one step"});
  }
  if (candidate.facts.watched_late) {
    coverage.not_checked.push_back(
        {"run.watch came after a capture, and that graph has no probes for what it added"});
  }
  return coverage;
}

}  // namespace gradaudit
