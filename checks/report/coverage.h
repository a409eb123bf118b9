// What an audit saw, and whether it could have seen a bug.
#pragma once

#include <vector>

#include "checks/compare/comparison.h"
#include "checks/report/report.h"

namespace gradaudit {

Coverage measure_coverage(const Trace& reference, const Trace& candidate,
                          const Comparison& comparison);

// The relative error that half of the compared gradients (values, if there are none) would have
// shown.
double measure_sensitivity(const Comparison& comparison);

// Empty if a pass would mean something. `report` has its coverage and sensitivity.
std::vector<Obstacle> find_obstacles(const Config& config, const Trace& reference,
                                     const Trace& candidate, const Comparison& comparison,
                                     const Report& report);

}  // namespace gradaudit
