// What a report says of torch.compile.
#pragma once

#include <optional>

#include "checks/report/finding.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// For a compiled candidate: reruns it through one more stage of the compiler at a time, and adds
// the stage that brings the fault in, and the ATen nodes next to the site.
void name_stage(const Config& config, Runs& runs, const Baseline& baseline, const Root& root,
                Finding& finding);

// If probes made the compiler break more graphs, or skip more CUDA graphs.
std::optional<Finding> probe_effect_note(const Baseline& baseline);

}  // namespace gradaudit
