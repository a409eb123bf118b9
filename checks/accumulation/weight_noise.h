// How far rounding alone moves the fitted weights. A fit's standard errors do not show that: one
// flipped ReLU, or an earlier step's rounding, changes all parameters alike.
#pragma once

#include "checks/accumulation/weights.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

class WeightNoise {
 public:
  WeightNoise(const Config& config, const Baseline& baseline, Runs& runs)
      : config_(config), baseline_(baseline), runs_(runs) {}

  // The share by which a weight of these windows may be off, by the measure in which `departure`
  // shows best. The first call takes noise runs, and gives 0 if the runner has none.
  double slack(const std::vector<Window>& windows, int step, const Shift& departure);

 private:
  const Config& config_;
  const Baseline& baseline_;
  Runs& runs_;
  std::optional<std::vector<TracePtr>> jittered_;
};

}  // namespace gradaudit
