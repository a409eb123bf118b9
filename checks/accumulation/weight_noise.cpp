#include "checks/accumulation/weight_noise.h"

#include <algorithm>

#include "checks/accumulation/weights.h"
#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {

double WeightNoise::slack(const std::vector<Window>& windows, int step) {
  constexpr double kMargin = 3;
  if (!jittered_) {
    jittered_.emplace();
    // A mirrored run would move each weight just as far.
    for (int pair = 0; pair < kNoisePairs; ++pair) {
      RunPlan plan =
          baseline_.plan(Role::Reference, concat("noise run ", pair + 1, " for the weights"));
      plan.jitter = Jitter{2 * pair, config_.seed};
      plan.stage = Stage::None;
      if (TracePtr trace = runs_.run(std::move(plan))) jittered_->push_back(std::move(trace));
    }
  }
  const Trace& reference = *baseline_.reference;
  const std::vector<Window> whole = find_windows(reference, *reference.find_step(step));
  Shift noise;
  for (const TracePtr& trace : *jittered_) {
    const Step* other = trace->find_step(step);
    const auto skips = [&](const Step& one) {
      return one.index <= step && skip_differently(reference, *trace, one.index);
    };
    if (other == nullptr || std::ranges::any_of(reference.steps, skips)) continue;
    const Shift shift = shift_of_weights(windows, whole, find_windows(*trace, *other));
    noise = {std::max(noise.largest, shift.largest), std::max(noise.typical, shift.typical)};
  }
  // The largest of many shifts grows with their number, and would hide a small error in all
  // weights.
  const Shift departure = departure_of_weights(windows, whole);
  const bool shows_only_together =
      departure.largest <= kMargin * noise.largest && departure.typical > kMargin * noise.typical;
  return kMargin * (shows_only_together ? noise.typical : noise.largest);
}

}  // namespace gradaudit
