#include "checks/report/sensitivity.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <map>
#include <utility>

#include "src/median.h"
#include "src/site_map.h"

namespace gradaudit {
namespace {

using Outcomes = std::vector<const Outcome*>;

// The steps that were judged locally, or all if none was; and the others.
std::pair<Outcomes, Outcomes> split_steps(const Comparison& comparison) {
  int last = -1;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.is_local) last = outcome.step;
  }
  std::pair<Outcomes, Outcomes> parts;
  for (const Outcome& outcome : comparison.outcomes) {
    if (!outcome.whole() || outcome.reference->fingerprint.norm == 0) continue;
    (last < 0 || outcome.step <= last ? parts.first : parts.second).push_back(&outcome);
  }
  return parts;
}

// Copies and sums of anchors are checked far more sharply, which says nothing of the backward.
bool is_computed(const Outcome& outcome) {
  if (!outcome.is_local) return true;
  const Measurement& measured = outcome.local->measured;
  return !measured.is_copy && (measured.site.kind == Kind::ParamGrad ||
                               is_of_activation(measured.site.kind) || measured.is_far);
}

// As shares of each step's change, which is all that a wrong gradient can spoil.
std::vector<double> limits_of_updates(const Outcomes& outcomes) {
  std::vector<double> limits;
  SiteMap<const Record*> latest;
  for (const Outcome* outcome : outcomes) {
    const Record& record = *outcome->reference;
    if (record.site.kind != Kind::State || record.shape.empty()) continue;
    const Record* before = std::exchange(latest.get(record.site, [] { return nullptr; }), &record);
    const double change =
        before != nullptr ? distance(record.fingerprint, before->fingerprint).relative() : 0;
    if (change > 0) limits.push_back(outcome->limit / std::min(change, 1.0));
  }
  return limits;
}

double typical_limit(const Outcomes& outcomes) {
  enum : std::uint8_t { kComputed, kCopied, kUpdates, kValues, kOthers, kRanks };
  std::array<std::vector<double>, kRanks> limits;  // The most telling first.
  for (const Outcome* outcome : outcomes) {
    const Kind kind = outcome->site().kind;
    const std::size_t rank = is_gradient(kind) ? (is_computed(*outcome) ? kComputed : kCopied)
                                               : (kind == Kind::Value ? kValues : kOthers);
    limits.at(rank).push_back(outcome->limit);
  }
  if (limits[kComputed].empty()) limits[kUpdates] = limits_of_updates(outcomes);
  for (std::vector<double>& some : limits) {
    if (some.empty()) continue;
    return std::min(median(std::move(some), Middle::Lower), std::numeric_limits<double>::max());
  }
  return 0;
}

// A limit that is small beside a weight may be much of its update.
double telling_limit(const Outcome& outcome) {
  constexpr double kMuchOfUpdate = 0.01;
  if (outcome.local == nullptr) return outcome.limit;
  const double of_update =
      outcome.limit / outcome.local->measured.share_of_whole(outcome.candidate->dtype);
  return of_update > kMuchOfUpdate ? of_update : outcome.limit;
}

}  // namespace

double measure_sensitivity(const Comparison& comparison) {
  return comparison.bitwise() ? 0 : typical_limit(split_steps(comparison).first);
}

std::vector<WeakSite> weakest_sites(const Comparison& comparison, double sensitivity) {
  constexpr double kTimes = 10;
  if (sensitivity == 0) return {};
  std::map<Site, double> limits;
  SiteMap<double*> known;
  for (const Outcome* outcome : split_steps(comparison).first) {
    if (outcome->before_step) continue;
    const double limit = telling_limit(*outcome);
    double& least = *known.get(outcome->site(), [&] { return &(limits[outcome->site()] = limit); });
    least = std::min(least, limit);
  }
  std::vector<WeakSite> sites;
  for (const auto& [site, limit] : limits) {
    if (limit > kTimes * sensitivity) sites.push_back({site, limit});
  }
  std::ranges::stable_sort(sites, std::greater(), &WeakSite::limit);
  return sites;
}

std::vector<Gap> beyond_sensitivity(const Comparison& comparison) {
  std::vector<Gap> gaps;
  if (comparison.bitwise()) return gaps;
  const auto [judged, later] = split_steps(comparison);
  if (const double limit = typical_limit(later); limit > 0) {
    gaps.push_back(
        {concat("errors below ", scientific(limit), " that begin in step ", later[0]->step,
                " or later, since anchors had no room for those steps")});
  }
  // As behind a layer that starts at zero.
  std::set<std::string> zeros;
  for (const Outcome& outcome : comparison.outcomes) {
    if (outcome.whole() && outcome.site().kind == Kind::ParamGrad)
      zeros.insert(outcome.site().name);
  }
  for (const Outcome* outcome : judged) {
    if (outcome->site().kind == Kind::ParamGrad) zeros.erase(outcome->site().name);
  }
  if (!zeros.empty()) {
    gaps.push_back(
        {"gradients that stayed zero, where no wrong factor shows", {zeros.begin(), zeros.end()}});
  }
  return gaps;
}

}  // namespace gradaudit
