// Whether a tensor that was still needed got other values: by a write that autograd cannot see, or
// by a recompute.
#pragma once

#include "checks/report/finding.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// `noted` is the run of `plan`, which has noted mutations. Many are harmless, so one counts only if
// a run in which a copy protects that tensor has other gradients.
std::vector<Finding> find_mutations(const Config& config, Runs& runs, const RunPlan& plan,
                                    const Trace& noted);

// The run that notes mutations, if one of them could be what sets two loops apart at this root.
std::optional<RunPlan> plan_for_mutations(const Config& config, const Baseline& baseline,
                                          const Root& root);

// For a finding that has only its phase. It keeps its step and its site.
void explain_by_mutations(const Config& config, Runs& runs, const Baseline& baseline,
                          const Root& root, Finding& finding);

}  // namespace gradaudit
