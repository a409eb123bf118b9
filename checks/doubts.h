// Differences that prove no fault.
#pragma once

#include "checks/report/casebook.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// Why a difference cannot be put down to the candidate, if anything says so. `finding` is its
// account.
std::optional<Obstacle> doubt_of(const Baseline& baseline, const Root& root,
                                 const Finding& finding);

// If a script starts over after some updates, and its reference does not. Its steps are then not
// the reference's.
std::optional<Obstacle> one_sided_warm_up(const Baseline& baseline);

// Without noise runs, a difference in the lower half of the digits may well be rounding. `eps` is
// of the narrowest type that the step computes in.
std::optional<Obstacle> unmeasured_rounding(const Baseline& baseline, const Outcome& fault,
                                            double eps);

}  // namespace gradaudit
