// Random numbers, which set micro-batches apart from a whole batch however right the loop is.
#pragma once

#include <optional>

#include "checks/explain/explainer.h"
#include "checks/report/casebook.h"

namespace gradaudit {

// For a fault against the whole batch, if other random numbers may be all that is behind it.
std::optional<Obstacle> draws_obstacle(const Baseline& baseline, const Root& root,
                                       Explainer& explainer);

// The share by which a micro-batch's weight may be off only because the forward computes other
// values in parts than whole. Random draws can bring about any weights.
double slack_of_forward(const Config& config, const Baseline& baseline, int step,
                        Explainer& explainer);

}  // namespace gradaudit
