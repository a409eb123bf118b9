// An audit: decides which runs it needs, and what they show.
#pragma once

#include "checks/report.h"
#include "checks/runs.h"
#include "src/config.h"

namespace gradaudit {

// Throws a ConfigError if a pattern matches nothing, and whatever `runner` throws.
Report audit(const Config& config, const Runner& runner);

}  // namespace gradaudit
