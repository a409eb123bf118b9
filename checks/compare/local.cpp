#include "checks/compare/local.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checks/compare/steps.h"

namespace gradaudit {
namespace {

using Ruling = LocalJudgement::Ruling;

constexpr auto kNumbers =
    std::array{&Deviation::error, &Deviation::scale, &Deviation::row, &Deviation::column};

// One rounding costs 0.21 eps in the L2 norm.
constexpr double kOneRounding = 0.21;

bool is_coarse_type(double eps) {
  return eps >= info(DType::Float16).eps;
}

// Eager may be more exact than a correct kernel has to be.
double floor_of(const Measurement& measured, const Record& record, double coarsest,
                const Facts& facts) {
  constexpr double kUlpsOfWideTypes = 32;
  // Fused optimizers hold 1 - beta in float32.
  constexpr double kLeastOfUpdates = 2e-4;
  const Site& site = record.site;
  const double eps = info(record.dtype).eps;
  double floor = is_coarse_type(eps) ? 2 * kOneRounding * measured.eps
                                     : std::max(2 * measured.eps, kUlpsOfWideTypes * eps);
  if (measured.is_of_change) floor = std::max(floor, kLeastOfUpdates);
  if (!is_coarse_type(coarsest)) return floor;
  // A compiled module may read its inputs before they are rounded. An update reads them after.
  const bool is_of_update =
      site.kind == Kind::State ? facts.optimized.contains(site.name.substr(0, site.name.rfind(':')))
                               : is_parameter_gradient(site.kind) && site.kind != Kind::ParamGrad;
  const bool is_short = !measured.is_far;
  return std::max(floor, is_of_update && is_short ? kLeastOfUpdates : 2 * kOneRounding * coarsest);
}

// From what rounding costs one correct computation. The fewer the elements, the more is chance.
Deviation limits_from(const Deviation& usual, double floor, double elements, bool is_short) {
  const double chance = 1 / std::sqrt(elements);
  const double margin = (is_short ? 1.8 : 4) + 8 * chance;
  floor *= (is_short ? 1 : 2) + 4 * chance;
  const double error = std::max(margin * usual.error, floor);
  return {error, std::max({margin * std::fabs(usual.scale), 0.7 * floor, 4 * chance * error}),
          std::max(2 * margin * usual.row, 3 * floor),
          std::max(2 * margin * usual.column, 3 * floor)};
}

// Where a few numbers decide a tensor's error, it varies from run to run, and the next may well be
// larger than all so far.
double limit_from(const std::vector<Deviation>& samples, double Deviation::* number) {
  constexpr double kSteady = 0.1;
  constexpr double kRanges = 12;
  const auto [least, most] = std::ranges::minmax(samples, {}, number);
  const double largest = std::max(std::fabs(least.*number), std::fabs(most.*number));
  const double range = most.*number - least.*number;
  const double margin = number == &Deviation::error ? 1.3 : 2.6;
  return margin * largest + kRanges * std::max(range - kSteady * largest, 0.0);
}

// Whether a row or column is a multiple of what it should be. No few signs bring that about.
bool has_whole_line(const Measurement& measured) {
  constexpr std::int64_t kFewestInLine = 16;
  return std::ranges::any_of(
      std::array{&measured.rows, &measured.columns}, [&](const Outliers* lines) {
        return lines->factor && measured.elements.count >= kFewestInLine * lines->count;
      });
}

// What is left of an error beside its part along the true tensor.
double rest_of(const Deviation& found) {
  return std::sqrt(std::max(found.error * found.error - found.scale * found.scale, 0.0));
}

// Only then can a factor explain it, whatever its limits come to be.
bool is_mostly_scale(const Deviation& found) {
  return std::fabs(found.scale) > rest_of(found);
}

// The wider type must resolve it too.
bool is_narrow_update(const Measurement& measured, const Record& record) {
  constexpr double kMostUlpsInUpdates = 100;
  return measured.is_of_change && is_coarse_type(info(record.dtype).eps) && !measured.is_far &&
         measured.eager.error > 0 && measured.eps < kMostUlpsInUpdates;
}

// Each run's eps is a share of its own unrounded update, so their ratio is that of the updates.
bool is_other_update(const Measurement& reference, const Measurement& own) {
  constexpr double kMostApart = 0.1;
  if (own.is_far) return false;  // Some of its rounding is not known.
  // No op has written it. If it has changed, a kernel did that unseen.
  if (own.is_copy) return std::fabs(1 + reference.candidate.scale) < kMostApart;
  return std::fabs(own.eps / reference.eps - 1) > kMostApart;
}

void raise(Deviation& limits, const Deviation& other) {
  for (const auto number : kNumbers) limits.*number = std::max(limits.*number, other.*number);
}

}  // namespace

bool is_as_large(const Deviation& found, const LocalJudgement& fault, double share) {
  return std::ranges::any_of(kNumbers, [&](const auto number) {
    const double size = std::fabs(fault.measured.candidate.*number);
    return size > fault.limits.*number && std::fabs(found.*number) >= share * size;
  });
}

bool is_scaled(const LocalJudgement& judgement) {
  const Deviation& found = judgement.measured.candidate;
  const double size = std::fabs(found.scale);
  // The rest grows with the tensor.
  const double allowed = judgement.limits.error * std::max(1.0, std::fabs(1 + found.scale));
  return size > judgement.limits.scale && is_mostly_scale(found) &&
         rest_of(found) <= std::max(allowed, 1e-3 * size);
}

// Two roundings may be more than a whole update of 16-bit state. They excuse no wrong scale if the
// candidate is further from the true update than any measured rounding, or computes another one.
void Local::Entry::narrow_scale() {
  constexpr double kLeastOfScale = 0.25;
  const Deviation& found = measured.candidate;
  if (found.error <= measured.eager.error) return;
  const double chance = 1 / std::sqrt(elements);
  const double limit = std::max({kLeastOfScale, 2 * chance, 4 * chance * rest_of(found)});
  double rounding = std::max(measured.eager.error, own ? own->error : 0);
  for (const Deviation& run : dithered) rounding = std::max(rounding, run.error);
  // The candidate's code runs before the dithered runs, or not at all.
  const bool may_be_other = has_other_update.value_or(dithered.empty());
  if (found.error > (1.1 + chance) * rounding ||
      (may_be_other && std::fabs(found.scale - measured.eager.scale) > limit)) {
    limits.scale = std::min(limits.scale, limit);
  }
}

void Local::Entry::rule() {
  // Long sums in another order, and fast approximations, cost this many times eager's rounding.
  constexpr double kPlainInWideTypes = 64;
  constexpr double kDrowned = 0.25;
  constexpr double kFewestForFactor = 64;
  const bool is_short = !measured.is_far;
  limits = limits_from(measured.eager, floor, elements, is_short);
  if (own) raise(limits, limits_from(*own, floor, elements, is_short));
  if (is_own_opaque) limits.error *= 2;
  if (!dithered.empty()) {
    const double margin = is_short ? 1 : 1.5;
    for (const auto number : kNumbers)
      limits.*number = std::max(limits.*number, margin * limit_from(dithered, number));
  }
  if (is_narrow_update) narrow_scale();
  excess = 0;
  for (const auto number : kNumbers) {
    const double found = std::fabs(measured.candidate.*number);
    if (found > 0) excess = std::max(excess, found / limits.*number);
  }
  // About one number in 1 / eps is so near zero that rounding decides its sign.
  if (measured.trail == Trail::Kinked && excess > 1 && !has_whole_line(measured) &&
      measured.elements.count > 0 && measured.elements.share <= coarsest_eps &&
      measured.elements.rest <= limits.error && measured.candidate.error < kDrowned) {
    limits.error = std::max(limits.error, measured.candidate.error);
    excess = 1;
  }
  if (!measured.is_comparable || excess <= 1) {
    ruling = measured.is_comparable ? Ruling::Agrees : Ruling::Open;
  } else if ((!is_coarse_type(coarsest_eps) && excess < kPlainInWideTypes) ||
             (measured.trail == Trail::Fragile && !is_mostly_scale(measured.candidate))) {
    ruling = Ruling::Open;
  } else if (std::ssize(dithered) < (excess > kPlainExcess ? 2 : kDitheredRuns)) {
    ruling = Ruling::Doubtful;
  } else {
    const bool is_telling = measured.trail == Trail::Plain ||
                            (measured.trail == Trail::Opaque && excess > kPlainExcess) ||
                            (measured.trail == Trail::Kinked && has_whole_line(measured)) ||
                            (elements >= kFewestForFactor && is_scaled(*this));
    // The rounding of state may be larger than its change, and is still bounded by the floor.
    const bool is_drowned = measured.eager.error >= std::max(kDrowned, is_short ? floor : 0);
    ruling = is_telling && !is_drowned ? Ruling::Wrong : Ruling::Open;
  }
}

void Local::add(const Trace& candidate, const std::vector<Measurement>& measurements,
                Yardstick yardstick, bool is_narrower) {
  // Beyond that, the candidate's rounding is itself the fault, as when it sums in too few bits.
  constexpr double kMostOfOwn = 8;
  const Step* step = nullptr;
  std::unordered_map<Site, std::vector<const Record*>, SiteHash> records;
  double coarsest = 0;
  for (const Measurement& measured : measurements) {
    if (step == nullptr || step->index != measured.step) {
      step = candidate.find_step(measured.step);
      if (step == nullptr) continue;
      records.clear();
      for (const Record& record : step->records) records[record.site].push_back(&record);
      coarsest = coarsest_eps(*step);
    }
    const std::vector<const Record*>& calls = records[measured.site];
    if (measured.occurrence >= std::ssize(calls)) continue;
    const Record* record = calls[measured.occurrence];
    if (yardstick != Yardstick::Eager && !entries_.contains(record)) continue;
    Entry& entry = entries_[record];
    if (yardstick == Yardstick::Eager) {
      const double eps = std::max(coarsest, measured.coarsest_eps);
      order_.push_back(record);
      entry.measured = measured;
      entry.elements = static_cast<double>(element_count(record->shape));
      entry.floor = floor_of(measured, *record, eps, candidate.facts);
      entry.coarsest_eps = eps;
      entry.is_narrow_update = is_narrow_update(measured, *record);
    } else if (entry.ruling != Ruling::Doubtful) {
      continue;
    } else if (yardstick == Yardstick::Dithered) {
      entry.dithered.push_back(measured.eager);
    } else {
      const double usual = std::max(entry.measured.eager.error, entry.floor / 2);
      if (is_narrower || measured.eager.error <= kMostOfOwn * usual) entry.own = measured.eager;
      entry.is_own_opaque = measured.trail == Trail::Opaque;
      entry.has_other_update = is_other_update(entry.measured, measured);
      if (measured.trail == Trail::Fragile && is_narrower) entry.measured.trail = Trail::Fragile;
    }
    entry.rule();
  }
}

const LocalJudgement* Local::of(const Record* record) const {
  const auto found = entries_.find(record);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<const LocalJudgement*> Local::ruled(Ruling ruling) const {
  std::vector<const LocalJudgement*> found;
  for (const Record* record : order_) {
    if (const Entry& entry = entries_.at(record); entry.ruling == ruling) found.push_back(&entry);
  }
  return found;
}

}  // namespace gradaudit
