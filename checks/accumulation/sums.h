// Gradients that are not the sums of their contributions.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "checks/accumulation/weights.h"
#include "checks/explain/explainer.h"

namespace gradaudit {

// Takes a taped run, to find the line that wrote or dropped `.grad`.
Finding with_line(BrokenSum broken, Explainer& explainer);

// Parameters whose sum is broken on purpose, as in a running mean: it ends at the whole batch's
// gradient, far nearer than the break would leave it.
std::set<std::string> summed_otherwise(const std::vector<Window>& windows,
                                       const std::vector<Window>& wholes);

// For a parameter's gradient that differs from eager's: if the candidate's is not the sum of its
// contributions and the reference's is, adds the weights, and the cause if it has none yet.
void explain_by_sums(const Baseline& baseline, Explainer& explainer, Finding& finding);

// If gradients are summed in a 16-bit type.
std::optional<Finding> accumulator_note(const Trace& candidate);

}  // namespace gradaudit
