#include "checks/accumulation/weight_noise.h"

#include <algorithm>
#include <array>

#include "checks/compare/steps.h"
#include "src/text.h"

namespace gradaudit {

double WeightNoise::slack(const std::vector<Window>& windows, int step, const Shift& departure) {
  constexpr double kMargin = 3;
  constexpr std::array kMeasures{&Shift::largest, &Shift::typical, &Shift::common};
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
    for (const auto measure : kMeasures) noise.*measure = std::max(noise.*measure, shift.*measure);
  }
  // The largest of many shifts grows with their number, and more so where micro-batches are alike.
  // It would hide a small error in all weights.
  for (const auto measure : kMeasures) {
    if (departure.*measure > kMargin * noise.*measure) return kMargin * noise.*measure;
  }
  return kMargin * noise.largest;
}

}  // namespace gradaudit
