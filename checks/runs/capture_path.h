// Models that take another path when they find themselves captured, as transformers' do.
#pragma once

#include "checks/report/casebook.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// If that path explains a difference, and gives the usual path's results when both run eagerly,
// it becomes the baseline's reference. The graph is then again held to every bit, where noise runs
// alone would loosen the whole audit. Files a note if the model asked.
void follow_capture_path(const Config& config, Runs& runs, Baseline& baseline, Casebook& casebook);

}  // namespace gradaudit
