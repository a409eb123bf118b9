// The one place that makes a verdict.
#pragma once

#include "checks/report/report.h"

namespace gradaudit {

// Orders the findings, turns the allowed ones into notes, and drops what follows from the first of
// the rest. Any of those fails the audit; otherwise any obstacle leaves it inconclusive.
Report decide(const Config& config, Casebook casebook, Survey survey);

}  // namespace gradaudit
