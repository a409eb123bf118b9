// Runs a C++ loop once, and returns its trace.
#pragma once

#include "gradaudit/gradaudit.h"
#include "src/config/config.h"
#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

// `known` has the backend and the device.
Trace execute(const Loop& loop, const Config& config, const RunPlan& plan, const Facts& known);

}  // namespace gradaudit
