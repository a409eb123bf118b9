// Gradients that are not the sums of their contributions.
#pragma once

#include <optional>

#include "checks/accumulation/weights.h"
#include "checks/explain/explainer.h"

namespace gradaudit {

// For a parameter's gradient that differs from eager's: if the candidate's is not the sum of its
// contributions and the reference's is, adds the weights, and the cause if it has none yet.
void explain_by_sums(const Baseline& baseline, Explainer& explainer, Finding& finding);

// If gradients are summed in a 16-bit type.
std::optional<Finding> accumulator_note(const Trace& candidate);

}  // namespace gradaudit
