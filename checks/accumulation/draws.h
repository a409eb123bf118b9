// Random numbers, which set micro-batches apart from a whole batch however right the loop is.
#pragma once

#include <optional>

#include "checks/explain/explainer.h"
#include "checks/report/casebook.h"

namespace gradaudit {

// If the runs drew other random numbers, or were fed other data, and that may be why they differ.
std::optional<Obstacle> incomparable(const Baseline& baseline, const Root& root,
                                     Explainer& explainer);

// Whether the micro-batches may have got other random numbers than the whole batch in that step.
bool draw_differently(const Baseline& baseline, int step, Explainer& explainer);

}  // namespace gradaudit
