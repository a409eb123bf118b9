// What ranks tell each other of the runs that they make together.
#pragma once

#include "src/config/config.h"
#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

// Whether one run of the loop can serve two ranks that want these plans.
bool is_same_run(RunPlan one, RunPlan other);

// What other ranks need of a run: fingerprints of parameters and their gradients. No values.
Trace digest(const Config& config, const Trace& trace);

}  // namespace gradaudit
