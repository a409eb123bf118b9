// Asks for the noise runs that tell rounding from faults.
#pragma once

#include "checks/runs/baseline.h"

namespace gradaudit {

// Whether the first fault is one that noise runs might excuse.
bool may_be_rounding(const Config& config, const Baseline& baseline);

// Sees that the reference repeats itself. Then adds pairs of noise runs while they might excuse the
// first fault, and compares again.
void allow_for_rounding(const Config& config, Runs& runs, Baseline& baseline);

}  // namespace gradaudit
