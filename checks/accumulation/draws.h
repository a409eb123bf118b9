// Random numbers, which set micro-batches apart from a whole batch however right the loop is.
#pragma once

#include <optional>

#include "checks/explain/explainer.h"
#include "checks/report/casebook.h"

namespace gradaudit {

// For a fault against the whole batch, if other random numbers may be all that is behind it.
std::optional<Obstacle> draws_obstacle(const Baseline& baseline, const Root& root,
                                       Explainer& explainer);

// Whether the micro-batches may have got other random numbers than the whole batch in that step.
bool draw_differently(const Baseline& baseline, int step, Explainer& explainer);

}  // namespace gradaudit
