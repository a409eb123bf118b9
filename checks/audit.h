// An audit: decides which runs it needs, and what they show.
#pragma once

#include "checks/report/report.h"
#include "checks/runs/baseline.h"
#include "checks/runs/runs.h"
#include "src/config/config.h"

namespace gradaudit {

// Throws a ConfigError if a pattern matches nothing, and whatever `runner` throws.
Report audit(const Config& config, const Runner& runner, Runs::Tapes tapes = Runs::Tapes::Possible);

// The second half of an audit, once the runs have been compared.
Report conclude(const Config& config, Runs& runs, Parity& parity);

}  // namespace gradaudit
