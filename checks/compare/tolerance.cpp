#include "checks/compare/tolerance.h"

#include <cmath>

#include "checks/compare/values.h"

namespace gradaudit {
namespace {

// A sketch's estimate of an error is trusted to be within this factor of the truth.
constexpr double kSketchMargin = 1.5;

// Sketches are summed in floats, so they cannot size an error that is relatively smaller.
constexpr double kSketchFloor = 5e-7;

double exact_error(const Record& reference, const Record& candidate) {
  std::vector<double> norms;  // Of blocks, which keeps l2_norm's range without a full copy.
  std::vector<double> block;
  for_each_scalar(reference, candidate, [&](std::size_t /*index*/, double left, double right) {
    if (!same_value(left, right)) block.push_back(right - left);
    if (block.size() < 4096) return;
    norms.push_back(l2_norm(block));
    block.clear();
  });
  norms.push_back(l2_norm(block));
  return l2_norm(norms);
}

bool all_close(const Record& reference, const Record& candidate, const Tolerance& tolerance) {
  const bool complex = info(reference.dtype).scalar != reference.dtype;
  bool close = true;
  double size = 0;
  double error = 0;
  for_each_scalar(reference, candidate, [&](std::size_t index, double left, double right) {
    if (std::isfinite(left)) size = std::hypot(size, left);
    if (!same_value(left, right)) error = std::hypot(error, right - left);
    if (complex && index % 2 == 0) return;
    close = close && error <= tolerance.atol + tolerance.rtol * size;
    size = error = 0;
  });
  return close;
}

// How many times the largest change in noise runs is put down to rounding.
constexpr double kNoiseMargin = 4;

// Rounding errors mostly cancel in a norm, so norms show a wrong scale sooner than distances do.
bool within_noise(const Record& reference, const Record& candidate, const Distance& gap,
                  const Wobble& noise, Judgement& result) {
  if (gap.scale == 0) {
    result.limit = noise.error > 0 ? INFINITY : 0;
    return noise.error > 0 && gap.error <= kNoiseMargin * noise.error;
  }
  const double usual = std::max(noise.error, info(candidate.dtype).eps);
  result.limit = kNoiseMargin * usual;
  const double drift = norm_change(reference.fingerprint, candidate.fingerprint) / gap.scale;
  if (usual == 0 || gap.relative() > result.limit) return false;
  if (drift > drift_limit(noise, candidate.dtype)) result.drift = drift;
  return result.drift == 0;
}

// Its elements cannot be compared, but it must be of a kind that rounding has given.
Judgement judge_erratic(const Fingerprint& expected, const Fingerprint& got, const Wobble& noise) {
  constexpr double kLargestGrowth = 64;
  if (got.nonfinite() > 0 && expected.nonfinite() == 0 && !noise.nonfinite) {
    return {.mismatch = Mismatch::Nonfinite, .error = INFINITY};
  }
  const double largest = std::max(expected.largest, noise.largest);
  if (largest > 0 && got.largest > kLargestGrowth * largest) {
    return {.mismatch = Mismatch::Values, .error = got.largest / largest, .limit = kLargestGrowth};
  }
  return {.bitwise = expected.hash == got.hash, .limit = INFINITY};
}

}  // namespace

// Equal elements round alike, so a norm may move as far as noise moves the whole tensor.
double drift_limit(const Wobble& noise, DType dtype) {
  return std::max({kNoiseMargin * noise.norm, noise.error, info(dtype).eps});
}

bool is_narrower(const Record& reference, const Record& candidate) {
  const auto& wide = info(reference.dtype);
  const auto& narrow = info(candidate.dtype);
  return is_floating(reference.dtype) && narrow.scalars == wide.scalars && narrow.eps > wide.eps;
}

Judgement judge(const Record& reference, const Record& candidate, const Tolerance& tolerance,
                const Wobble* noise, bool may_be_narrower) {
  const bool has_its_type =
      reference.dtype == candidate.dtype || (may_be_narrower && is_narrower(reference, candidate));
  if (tolerance.mode != Tolerance::Mode::Auto) noise = nullptr;
  if (noise != nullptr && noise->erratic && has_its_type) {
    return judge_erratic(reference.fingerprint, candidate.fingerprint, *noise);
  }
  if (reference.shape != candidate.shape) return {.mismatch = Mismatch::Shape};
  if (!has_its_type) return {.mismatch = Mismatch::DType};
  const Fingerprint& expected = reference.fingerprint;
  const Fingerprint& got = candidate.fingerprint;
  const bool exact_values = have_values(reference, candidate);
  Distance gap = distance(expected, got);

  Judgement result;
  result.bitwise = expected.hash == got.hash;
  if (tolerance.mode == Tolerance::Mode::Relative) result.limit = tolerance.relative;
  if (tolerance.mode == Tolerance::Mode::Elementwise) {
    const double spread = std::sqrt(static_cast<double>(element_count(reference.shape)));
    result.limit = tolerance.rtol + Distance{tolerance.atol * spread, gap.scale}.relative();
  }
  const bool rounding = noise != nullptr && within_noise(reference, candidate, gap, *noise, result);
  if (result.bitwise) return result;
  if (expected.nonfinite_hash != got.nonfinite_hash) {
    result.mismatch = Mismatch::Nonfinite;
    result.error = INFINITY;
    return result;
  }
  if (exact_values) gap.error = exact_error(reference, candidate);
  result.error = gap.relative();

  bool agree = result.limit > 0 && result.error <= result.limit;
  if (noise != nullptr) {
    agree = rounding;
  } else if (result.limit > 0 && !exact_values) {
    const bool surely_over = result.error > result.limit * kSketchMargin + kSketchFloor;
    const bool surely_under = result.error * kSketchMargin + kSketchFloor <= result.limit;
    // A small L2 error may still hold one element that is not close.
    result.needs_values =
        tolerance.mode == Tolerance::Mode::Elementwise || (!surely_over && !surely_under);
  } else if (result.limit > 0 && tolerance.mode == Tolerance::Mode::Elementwise) {
    agree = all_close(reference, candidate, tolerance);
  }
  if (!agree) result.mismatch = Mismatch::Values;
  return result;
}

}  // namespace gradaudit
