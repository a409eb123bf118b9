// What activations show of how a batch was split.
#pragma once

#include "checks/report/report.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// The eps of the narrowest type that a step computes in.
double coarsest_eps(const Step& step);

// Whether some module gets in several calls what it gets in fewer in `whole`.
bool is_split(const Step& whole, const Step& split);

// For gradients that differ from the whole batch's at any weights: names samples that are missing
// or other, or a layer that mixes them.
void explain_by_batches(const Parity& parity, Finding& finding);

}  // namespace gradaudit
