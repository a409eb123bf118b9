#include "src/fingerprint.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace gradaudit {
namespace {

double root(const double* squares) {
  // libstdc++'s hypot of three gives NaN for an infinity.
  return std::hypot(std::hypot(std::sqrt(squares[Totals::kSmall]) / kRangeScale,
                               std::sqrt(squares[Totals::kMedium])),
                    std::sqrt(squares[Totals::kLarge]) * kRangeScale);
}

// Whether no square has overflowed, and none that matters has vanished.
bool is_in_range(double squares) {
  return squares > 0x1p-800 && squares < INFINITY;
}

double gap(const Sketch& left, const Sketch& right) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < kBuckets; ++i) squares += (left[i] - right[i]) * (left[i] - right[i]);
  if (is_in_range(squares)) return std::sqrt(squares);
  Sketch difference;
  std::ranges::transform(left, right, difference.begin(), std::minus<>());
  return l2_norm(difference);
}

}  // namespace

Sketch Fingerprint::whole_sketch() const {
  Sketch whole = *sketch;
  std::ranges::transform(mask_sketch, whole, whole.begin(), std::plus<>());
  return whole;
}

Fingerprint finish(const Sums& sums) {
  const Totals& totals = sums.totals;
  Fingerprint result;
  result.hash = totals.counts[Totals::kHash];
  result.nonfinite_hash = totals.counts[Totals::kNonfiniteHash];
  result.mask_hash = totals.counts[Totals::kMaskHash];
  result.nans = totals.counts[Totals::kNans];
  result.infinities = totals.counts[Totals::kInfinities];
  result.masked = totals.counts[Totals::kMasked];
  result.unmasked_norm = root(totals.squares);
  result.norm = std::hypot(result.unmasked_norm, root(totals.squares + Totals::kOfMasks));
  result.largest = totals.largest;
  result.sketch = SharedSketch(std::to_array(sums.sketch));
  if (result.masked > 0) result.mask_sketch.assign(sums.mask_sketch, sums.mask_sketch + kBuckets);
  return result;
}

Distance distance(const Fingerprint& reference, const Fingerprint& candidate) {
  if (reference.hash == candidate.hash) return {0, reference.unmasked_norm};
  if (reference.mask_hash == candidate.mask_hash) {
    return {gap(*reference.sketch, *candidate.sketch), reference.unmasked_norm};
  }
  return {gap(reference.whole_sketch(), candidate.whole_sketch()), reference.norm};
}

double norm_change(const Fingerprint& reference, const Fingerprint& candidate) {
  return reference.mask_hash == candidate.mask_hash
             ? std::fabs(candidate.unmasked_norm - reference.unmasked_norm)
             : std::fabs(candidate.norm - reference.norm);
}

double l2_norm(std::span<const double> values) {
  double squares = 0;
  const std::size_t count = values.size();
#pragma omp simd reduction(+ : squares)
  for (std::size_t i = 0; i < count; ++i) squares += values[i] * values[i];
  if (is_in_range(squares)) return std::sqrt(squares);

  Totals totals{};
  for (const double value : values) {
    if (!std::isfinite(value)) return INFINITY;
    totals.add_square(std::fabs(value), 0);
  }
  return root(totals.squares);
}

}  // namespace gradaudit
