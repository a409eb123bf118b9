#include "checks/runs/other_data.h"

#include <algorithm>
#include <cmath>

#include "checks/compare/pooling.h"
#include "checks/compare/steps.h"
#include "checks/runs/repetition.h"
#include "src/text.h"

namespace gradaudit {
namespace {

bool has_other_values(const Pooled& whole, const Pooled& parts, DType dtype) {
  const double slack = std::max(1e-5, 8 * info(dtype).eps);
  return whole.elements == parts.elements &&
         std::fabs(whole.squares - parts.squares) > slack * whole.squares;
}

// One run may have read further ahead.
bool have_other_samples(const Facts& one, const Facts& other) {
  return std::ranges::any_of(one.samples, [&other](const auto& pass) {
    const auto same = other.samples.find(pass.first);
    if (same == other.samples.end()) return false;
    const auto ends = std::ranges::mismatch(pass.second, same->second);
    return ends.in1 != pass.second.end() && ends.in2 != same->second.end();
  });
}

}  // namespace

std::optional<Obstacle> other_samples(const Baseline& baseline, int step) {
  const Step* whole = baseline.reference->find_step(step);
  const Step* split = baseline.probed.trace->find_step(step);
  if (whole == nullptr || split == nullptr) return {};
  const std::map<Site, Pooled> parts = pool(*split);
  const Record* first = first_shared(*whole, parts);
  if (!is_fed(first, *whole)) return {};
  if (!has_other_values(pool(*whole).at(first->site), parts.at(first->site), first->dtype))
    return {};
  return Obstacle{concat("the two runs were fed different data: in step ", step,
                         ", the micro-batches that reach ", first->site.name,
                         " do not make up the whole batch"),
                  "give both the same samples for each update", Obstacle::Sort::Comparison};
}

bool loads_otherwise(const Baseline& baseline) {
  const Trace& reference = *baseline.reference;
  const std::optional<Root> root = first_root(baseline);
  if (!root || !have_other_samples(reference.facts, baseline.probed.trace->facts)) return false;
  // A whole batch's inputs are compared only by their sum of squares, which a flip leaves as it is.
  if (baseline.pairing.whole_batch) return true;
  // Where the inputs are the same, it was a warm-up that took the other samples.
  return std::ranges::any_of(baseline.probed.comparison.outcomes, [&](const Outcome& outcome) {
    return outcome.step == root->outcome->step && is_other_data(outcome, reference);
  });
}

std::optional<Obstacle> other_data(const Baseline& baseline) {
  const Trace& reference = *baseline.reference;
  if (!baseline.loops.is_script || reference.steps.empty()) return {};
  if (loads_otherwise(baseline)) {
    return Obstacle{
        "the two runs were fed different data: their DataLoaders gave other samples, and the "
        "reference's could not be given to the candidate",
        "seed the shuffling, and make each sample depend on its index alone",
        Obstacle::Sort::Comparison};
  }
  if (!baseline.pairing.whole_batch) return {};
  return other_samples(baseline, reference.steps[0].index);
}

}  // namespace gradaudit
