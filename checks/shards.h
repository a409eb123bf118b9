// Holds a loop on some ranks against itself on another number of them, mostly one.
#pragma once

#include "checks/report/report.h"
#include "checks/shards/runs.h"

namespace gradaudit {

// `stored` is what the ends of two recordings have shown, if the runs come from those.
Report audit_ranks(const Config& config, RanksRunner runner, std::optional<Casebook> stored = {});

}  // namespace gradaudit
