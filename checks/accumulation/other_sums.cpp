#include "checks/accumulation/other_sums.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace gradaudit {
namespace {

double cosine(const Sketch& one, const Sketch& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0) /
         (l2_norm(one) * l2_norm(other));
}

// What a mask takes away is orthogonal to what it leaves. Clipping and scaling take a part of that.
bool masks(const Record& before, const MicroBatch& batch) {
  constexpr double kOrthogonal = 0.3;  // Five times the error of a cosine between sketches.
  const Sketch kept = held_before(batch);
  Sketch removed = before.fingerprint.whole_sketch();
  std::ranges::transform(removed, kept, removed.begin(), std::minus<>());
  return std::fabs(cosine(kept, removed)) < kOrthogonal;
}

}  // namespace

std::set<std::string> summed_otherwise(const std::vector<Window>& windows,
                                       const std::vector<Window>& wholes) {
  constexpr double kLargestRest = 0.05;
  std::set<std::string> names;
  for (const Window& window : windows) {
    if (window.first_break() < 0 || window.final == nullptr) continue;
    if (std::ranges::count(window.batches, Link::Doubles, &MicroBatch::link) > 0) continue;
    const Window* whole = counterpart(window, wholes);
    if (whole == nullptr || whole->first_break() >= 0 || whole->final == nullptr) continue;
    const double error = distance(whole->final->fingerprint, window.final->fingerprint).relative();
    if (error < kLargestRest * std::min(rounding_loss(window), 1.0)) names.insert(window.name);
  }
  return names;
}

bool is_masked(const Window& window) {
  if (window.first_break() < 1 || window.final == nullptr) return false;
  for (std::size_t i = 1; i < window.batches.size(); ++i) {
    const MicroBatch& batch = window.batches[i];
    if (batch.link == Link::Adds) continue;
    if (batch.link != Link::Other || !masks(*window.batches[i - 1].sum, batch)) return false;
  }
  const Record& sum = *window.batches.back().sum;
  const double eps = std::max(1e-4, info(sum.dtype).eps);
  return cosine(sum.fingerprint.whole_sketch(), window.final->fingerprint.whole_sketch()) <
         1 - eps * eps;
}

bool is_running_mean(const Window& window) {
  if (window.first_break() != 1) return false;
  for (std::size_t i = 1; i < window.batches.size(); ++i) {
    const MicroBatch& batch = window.batches[i];
    const double factor = static_cast<double>(i) / static_cast<double>(i + 1);
    if (!adds_to(batch, *window.batches[i - 1].sum, factor, 2 * info(batch.sum->dtype).eps))
      return false;
  }
  return true;
}

bool is_summed_elsewhere(const std::vector<Window>& windows, const Step& step, const Facts& facts) {
  const auto is_held = [&facts](const Window& window) {
    return facts.optimized.contains(window.name);
  };
  const auto is_emptied = [](const Window& window) {
    const int at = window.first_break();
    return at > 0 && window.batches[at].link == Link::Replaces;
  };
  return step.update && std::ranges::none_of(windows, is_held) &&
         std::ranges::any_of(windows, is_emptied);
}

}  // namespace gradaudit
