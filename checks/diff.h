// Compares two stored traces.
#pragma once

#include "checks/report/report.h"
#include "src/store/recording.h"

namespace gradaudit {

// Throws a ConfigError if they have different numbers of ranks, and a TraceError if one is damaged.
Report diff(const Config& config, const Recording& reference, const Recording& candidate);

}  // namespace gradaudit
