// Whether the two runs were given the same samples.
#pragma once

#include <optional>

#include "checks/report/casebook.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// If the micro-batches of that step have other samples than the whole batch.
std::optional<Obstacle> other_samples(const Baseline& baseline, int step);

// Whether the scripts' DataLoaders gave them other samples, and that may be why they differ.
bool loads_otherwise(const Baseline& baseline);

// If two scripts were given other samples, so that further runs could show nothing.
std::optional<Obstacle> other_data(const Baseline& baseline);

}  // namespace gradaudit
