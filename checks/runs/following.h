// The runs of local judging: candidates that keep anchors, and eager runs that follow them.
#pragma once

#include "checks/runs/baseline.h"

namespace gradaudit {

// Where all is equal bit for bit up to a tensor that is far off, the modules around it are judged
// first, which takes few anchors. Returns whether that showed a fault, and only then changes the
// baseline.
bool stands_at_first_look(const Config& config, Runs& runs, Baseline& baseline);

// Announces the runs of that look. Returns whether there will be one.
bool expect_first_look(const Config& config, Runs& runs, const Baseline& baseline);

// Returns whether there are anchors to judge by. It may replace the baseline's runs with ones that
// keep them.
bool keep_anchors(const Config& config, Runs& runs, Baseline& baseline);

// Gives both sides their local judgements, and compares them again. Where a run fails, noise runs
// are left to judge.
void judge_locally(const Config& config, Runs& runs, Baseline& baseline);

// Another run of the candidate, up to the root's step, and compared as the root was. It has no
// trace if the runner cannot make it.
Side judge_variant(const Config& config, Runs& runs, const Baseline& baseline, const Root& root,
                   RunPlan plan);

}  // namespace gradaudit
