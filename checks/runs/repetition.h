// Whether the reference repeats itself. If it does not, what it differs in from the candidate
// proves nothing, and noise runs would measure more than rounding.
#pragma once

#include "checks/report/casebook.h"
#include "checks/runs/baseline.h"

namespace gradaudit {

// Nothing if two runs of the reference agree, or start to differ as kernels with atomics do.
std::optional<Unrepeated> find_unrepeated(const Config& config, const Trace& first,
                                          const Trace& second);

// The same for a noise run, by what comes before any jitter: the start state and the first data.
std::optional<Unrepeated> find_unrepeated_start(const Config& config, const Trace& reference,
                                                const Trace& jittered);

// Whether the outcome is of data, which differs by more than rounding.
bool is_other_data(const Outcome& outcome, const Trace& reference);

// Whether other data would look like this root. The run without probes shows no inputs.
bool may_be_data(const Root& root, const Baseline& baseline);

// Whether any data in a noise run is other than the reference's.
bool has_other_data(const Config& config, const Trace& reference, const Trace& jittered);

RunPlan rerun_plan(const Baseline& baseline);

// Runs the reference again as it is. For data it does so several times, since that may be drawn
// otherwise only now and then, as when one batch in ten is flipped.
void rerun_reference(const Config& config, Runs& runs, Baseline& baseline, bool for_data);

// For a rerun with other bits than the reference. If one more run has the rerun's, they come from
// no race. Nothing unless they differ by more than local judging would let pass.
std::optional<Unrepeated> find_lasting_change(const Config& config, Runs& runs,
                                              const Baseline& baseline);

Obstacle obstacle_of(const Unrepeated& unrepeated);

}  // namespace gradaudit
