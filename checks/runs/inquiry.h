// The runs of `check: gradients`.
#pragma once

#include "checks/runs/baseline.h"

namespace gradaudit {

RunPlan inquiry_plan(std::optional<Stage> stage = std::nullopt);

// Announces those that the config will likely take.
void expect_inquiries(const Config& config, const Runs& runs);

// Whether no check needs a reference.
bool stands_alone(const Config& config);

// With one run on both sides, for the checks that look at a candidate by itself. If that run has
// failed, one without our hooks takes its place.
Baseline lone_baseline(const Config& config, Loops loops, Runs& runs, TracePtr run);

}  // namespace gradaudit
