// Which tensors a candidate keeps for local judging.
#pragma once

#include <cstdint>
#include <vector>

#include "src/run_plan.h"
#include "src/trace.h"

namespace gradaudit {

// As many whole steps as fit in `bytes`. If not even one does, the first in several windows, each
// of neighbouring modules with their parameters. Nothing for a run without steps.
std::vector<Anchoring> plan_windows(const Trace& trace, std::uint64_t bytes);

// The modules that run just before a record of the step, and that record's own, up to that step.
Anchoring window_before(const Step& step, const Record& record);

// `plan`, keeping those anchors. `side` is the one that its run is judged as.
RunPlan with_anchors(RunPlan plan, Role side, Anchoring anchoring);

}  // namespace gradaudit
